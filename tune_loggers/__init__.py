"""Fast, lossless TensorBoard, CSV and JSON logging for Ray Tune and RLlib."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tune_loggers.board import TensorBoardServer
    from tune_loggers.core.flatten import Row, to_tf_values
    from tune_loggers.creator import tf2_logger_creator_factory
    from tune_loggers.formats.tensors import Mode
    from tune_loggers.functions import (
        add_note,
        compare_trials,
        describe_trial,
        export_results,
        list_metrics,
        list_sweeps,
        parameter_importance,
        plot_results,
        read_lineage,
        read_results,
        read_trials,
        report_results,
        suggest_space,
        summarize_results,
        tabulate_results,
    )
    from tune_loggers.integrations.callbacks import (
        CSVLoggerCallback,
        JsonLoggerCallback,
        TF2LoggerCallback,
        logger_callbacks,
    )
    from tune_loggers.integrations.confirm_search import ConfirmSearch
    from tune_loggers.integrations.distributed import DistributedWriter
    from tune_loggers.integrations.train import TrainLoggerCallback
    from tune_loggers.integrations.trainable import Trainable, attach
    from tune_loggers.loggers.base import Logger, Run
    from tune_loggers.loggers.csv import CSVLogger
    from tune_loggers.loggers.json import JsonLogger
    from tune_loggers.loggers.tf2 import TF2Logger
    from tune_loggers.loggers.unified import LOGGERS, UnifiedLogger
    from tune_loggers.reading.tensors import TensorReader
    from tune_loggers.sweep import Sweep
    from tune_loggers.writers.summary_writer import SummaryWriter
    from tune_loggers.writers.tensor_writer import TensorWriter

__version__ = "0.1.0"

import_module(f"{__name__}.core")  # It notes the working directory, before the script can change that.

__all__ = [
    "LOGGERS",
    "CSVLogger",
    "CSVLoggerCallback",
    "ConfirmSearch",
    "DistributedWriter",
    "JsonLogger",
    "JsonLoggerCallback",
    "Logger",
    "Mode",
    "Row",
    "Run",
    "SummaryWriter",
    "Sweep",
    "TF2Logger",
    "TF2LoggerCallback",
    "TensorBoardServer",
    "TensorReader",
    "TensorWriter",
    "TrainLoggerCallback",
    "Trainable",
    "UnifiedLogger",
    "add_note",
    "attach",
    "compare_trials",
    "describe_trial",
    "export_results",
    "list_metrics",
    "list_sweeps",
    "logger_callbacks",
    "parameter_importance",
    "plot_results",
    "read_lineage",
    "read_results",
    "read_trials",
    "report_results",
    "suggest_space",
    "summarize_results",
    "tabulate_results",
    "tf2_logger_creator_factory",
    "to_tf_values",
]

# Each name loads on first use, so that nobody waits for Ray, pandas or torch without needing them. A name
# that is not listed here is in `functions`.
_MODULES = {
    "board": ["TensorBoardServer"],
    "integrations.confirm_search": ["ConfirmSearch"],
    "creator": ["tf2_logger_creator_factory"],
    "integrations.callbacks": ["CSVLoggerCallback", "JsonLoggerCallback", "TF2LoggerCallback", "logger_callbacks"],
    "integrations.distributed": ["DistributedWriter"],
    "integrations.train": ["TrainLoggerCallback"],
    "integrations.trainable": ["Trainable", "attach"],
    "loggers.base": ["Logger", "Run"],
    "loggers.csv": ["CSVLogger"],
    "loggers.json": ["JsonLogger"],
    "core.flatten": ["Row", "to_tf_values"],
    "loggers.tf2": ["TF2Logger"],
    "loggers.unified": ["LOGGERS", "UnifiedLogger"],
    "sweep": ["Sweep"],
    "writers.summary_writer": ["SummaryWriter"],
    "formats.tensors": ["Mode"],
    "reading.tensors": ["TensorReader"],
    "writers.tensor_writer": ["TensorWriter"],
}

if not TYPE_CHECKING:  # If a type checker saw this, it would accept any name at all.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = next((module for module, names in _MODULES.items() if name in names), "functions")
        globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
