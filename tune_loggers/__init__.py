"""Fast, lossless TensorBoard, CSV and JSON logging for Ray Tune and RLlib."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # To a type checker, `X as X` means that the name is public.
    from tune_loggers.board import TensorBoardServer as TensorBoardServer
    from tune_loggers.core.flatten import Row as Row
    from tune_loggers.core.flatten import to_tf_values as to_tf_values
    from tune_loggers.creator import tf2_logger_creator_factory as tf2_logger_creator_factory
    from tune_loggers.formats.tensors import Mode as Mode
    from tune_loggers.functions import add_note as add_note
    from tune_loggers.functions import compare_trials as compare_trials
    from tune_loggers.functions import describe_trial as describe_trial
    from tune_loggers.functions import export_results as export_results
    from tune_loggers.functions import list_metrics as list_metrics
    from tune_loggers.functions import list_sweeps as list_sweeps
    from tune_loggers.functions import parameter_importance as parameter_importance
    from tune_loggers.functions import plot_results as plot_results
    from tune_loggers.functions import read_lineage as read_lineage
    from tune_loggers.functions import read_results as read_results
    from tune_loggers.functions import read_trials as read_trials
    from tune_loggers.functions import report_results as report_results
    from tune_loggers.functions import suggest_space as suggest_space
    from tune_loggers.functions import summarize_results as summarize_results
    from tune_loggers.functions import tabulate_results as tabulate_results
    from tune_loggers.integrations.callbacks import CSVLoggerCallback as CSVLoggerCallback
    from tune_loggers.integrations.callbacks import JsonLoggerCallback as JsonLoggerCallback
    from tune_loggers.integrations.callbacks import TF2LoggerCallback as TF2LoggerCallback
    from tune_loggers.integrations.callbacks import logger_callbacks as logger_callbacks
    from tune_loggers.integrations.confirm_search import ConfirmSearch as ConfirmSearch
    from tune_loggers.integrations.distributed import DistributedWriter as DistributedWriter
    from tune_loggers.integrations.train import TrainLoggerCallback as TrainLoggerCallback
    from tune_loggers.integrations.trainable import Trainable as Trainable
    from tune_loggers.integrations.trainable import attach as attach
    from tune_loggers.loggers.base import Logger as Logger
    from tune_loggers.loggers.base import Run as Run
    from tune_loggers.loggers.csv import CSVLogger as CSVLogger
    from tune_loggers.loggers.json import JsonLogger as JsonLogger
    from tune_loggers.loggers.tf2 import TF2Logger as TF2Logger
    from tune_loggers.loggers.unified import LOGGERS as LOGGERS
    from tune_loggers.loggers.unified import UnifiedLogger as UnifiedLogger
    from tune_loggers.reading.tensors import TensorReader as TensorReader
    from tune_loggers.sweep import Sweep as Sweep
    from tune_loggers.writers.summary_writer import SummaryWriter as SummaryWriter
    from tune_loggers.writers.tensor_writer import TensorWriter as TensorWriter

__version__ = "0.1.0"

import_module(f"{__name__}.core")  # It notes the working directory, before the script can change that.

# Each name loads on first use, so that nobody waits for Ray, pandas or torch without needing them.
_MODULES = {
    "board": ["TensorBoardServer"],
    "integrations.confirm_search": ["ConfirmSearch"],
    "creator": ["tf2_logger_creator_factory"],
    "functions": [
        "add_note",
        "compare_trials",
        "describe_trial",
        "export_results",
        "list_metrics",
        "list_sweeps",
        "parameter_importance",
        "plot_results",
        "read_lineage",
        "read_results",
        "read_trials",
        "report_results",
        "suggest_space",
        "summarize_results",
        "tabulate_results",
    ],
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
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = next(module for module, names in _MODULES.items() if name in names)
        globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
