"""The file names and result keys that Ray and this package agree on."""

RESULT_FILE = "result.json"
PROGRESS_FILE = "progress.csv"
PARAMS_JSON = "params.json"
PARAMS_PICKLE = "params.pkl"

CONFIG = "config"
CSV_FIELDNAMES = "csv_fieldnames"
ITERATION = "training_iteration"
SINCE_RESTORE = "iterations_since_restore"

#: What Ray's own logger puts before its tags.
RAY_PREFIX = "ray/tune/"

#: The x axis, best first.
STEP_KEYS = ("timesteps_total", "num_env_steps_sampled_lifetime", ITERATION)

#: What Ray adds to a result as text.
RAY_TEXT_KEYS = frozenset(
    {"trial_id", "experiment_id", "experiment_tag", "date", "hostname", "node_ip", "checkpoint_dir_name"}
)

#: Top-level keys that are bookkeeping, not metrics, and stay out of TensorBoard.
NOT_PLOTTED = RAY_TEXT_KEYS | {
    CONFIG,
    CSV_FIELDNAMES,
    ITERATION,
    SINCE_RESTORE,
    "time_since_restore",
    "timesteps_since_restore",
    "pid",
    "timestamp",
    "time_total_s",
    "done",
    "should_checkpoint",
    "__duplicate__",
}

#: A column of ``progress.csv`` whose JSON objects hold cells that have no column of their own yet.
LATE_COLUMN = "__late_columns__"


def config_history_of(results_file: str) -> str:
    """The file that says which rows of a results file had which config.

    >>> config_history_of("progress.csv")
    'progress.configs.jsonl'
    """
    return results_file.rpartition(".")[0] + ".configs.jsonl"
