from contextlib import closing
from pathlib import Path

from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger

ALL = (CSVLogger, TF2Logger, JsonLogger)


def log(logdir, results, config=None, loggers=ALL, **options):
    """Open, log every result, and close."""
    with closing(UnifiedLogger(config or {}, logdir, loggers=loggers, **options)) as logger:
        for result in results:
            logger.on_result(result)
    return logdir


def iterations(*numbers, **extra):
    """Results as a trial gives them after a start or a restore."""
    return [
        {"training_iteration": number, "iterations_since_restore": count, "loss": float(number), **extra}
        for count, number in enumerate(numbers, 1)
    ]


def without_record(logdir):
    """As the first release, or another program, would have left the directory."""
    Path(logdir, "run.jsonl").unlink()
    return logdir
