from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger

ALL = (CSVLogger, TF2Logger, JsonLogger)


def log(logdir, results, config=None, loggers=ALL, **options):
    """Open, log every result, and close."""
    with UnifiedLogger(config or {}, logdir, loggers=loggers, **options) as logger:
        for result in results:
            logger.on_result(result)
    return logdir


def iterations(*numbers, **extra):
    """Results as a trial gives them after a start or a restore."""
    return [
        {"training_iteration": number, "iterations_since_restore": count, "loss": float(number), **extra}
        for count, number in enumerate(numbers, 1)
    ]
