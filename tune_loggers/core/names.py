"""The file names and result keys that Ray and this package agree on."""

RESULT_FILE = "result.json"
PROGRESS_FILE = "progress.csv"
RECORD_FILE = "run.jsonl"
SYSTEM_FILE = "system.jsonl"
#: What the run record calls a directory's event files, taken together.
EVENTS = "events"
PARAMS_JSON = "params.json"
PARAMS_PICKLE = "params.pkl"
#: An empty file, which the processes that write to a directory lock in turn.
LOCK_FILE = ".lock"
#: TensorBoard's list of a directory's embeddings, to which every writer adds.
PROJECTOR_CONFIG = "projector_config.pbtxt"

CONFIG = "config"
CSV_FIELDNAMES = "csv_fieldnames"
ITERATION = "training_iteration"
DONE = "done"
TIMESTEPS = "timesteps_total"
SINCE_RESTORE = "iterations_since_restore"

#: What Ray's own logger puts before its tags.
RAY_PREFIX = "ray/tune/"

#: Ray's keys for the x axis, best first.
STEP_KEYS = (TIMESTEPS, "num_env_steps_sampled_lifetime", ITERATION)
#: What hand-written training loops call their step, best first.
LOOP_KEYS = ("global_step", "step", "epoch")
#: Event files store an index into these, so add only at the end.
AXIS_KEYS = (*STEP_KEYS, *LOOP_KEYS)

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


def is_event_file(name: str) -> bool:
    name = name.rpartition("/")[2]
    return "tfevents" in name and not name.endswith((".profile-empty", ".tmp"))


def is_log(name: str) -> bool:
    """Whether a file of a run, named from the run's directory, is one of ours that is only ever appended to."""
    is_tensors = name.startswith("tensors/") and name.endswith((".data", ".index"))
    return name in (RESULT_FILE, PROGRESS_FILE, RECORD_FILE, SYSTEM_FILE) or is_tensors or is_event_file(name)


def is_ours(name: str) -> bool:
    """Whether the built-in loggers write a file of this name."""
    return is_log(name) or name in (PARAMS_JSON, PARAMS_PICKLE) or name.startswith("progress.")


def is_of_this_run(name: str) -> bool:
    """False for the files of an earlier or later run that is kept inside this one's directory."""
    return not name.startswith(("earlier_", "continued_"))


def config_history_of(results_file: str) -> str:
    """The file that says which config each row of a results file had. Only logs without a run record have it.

    >>> config_history_of("progress.csv")
    'progress.configs.jsonl'
    """
    return results_file.rpartition(".")[0] + ".configs.jsonl"
