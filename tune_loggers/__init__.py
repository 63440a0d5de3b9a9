"""Fast, lossless TensorBoard, CSV and JSON logging for Ray Tune and RLlib."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tune_loggers.board import TensorBoardServer
    from tune_loggers.core.flatten import Row, to_tf_values
    from tune_loggers.creator import tf2_logger_creator_factory
    from tune_loggers.formats.tensors.records import Mode
    from tune_loggers.integrations.callbacks import (
        CSVLoggerCallback,
        JsonLoggerCallback,
        TF2LoggerCallback,
        logger_callbacks,
    )
    from tune_loggers.integrations.distributed import DistributedWriter
    from tune_loggers.integrations.train import TrainLoggerCallback
    from tune_loggers.integrations.trainable import Trainable, attach
    from tune_loggers.loggers.base import Logger
    from tune_loggers.loggers.csv import CSVLogger
    from tune_loggers.loggers.json import JsonLogger
    from tune_loggers.loggers.run import Run
    from tune_loggers.loggers.tf2 import TF2Logger
    from tune_loggers.loggers.unified import LOGGERS, UnifiedLogger
    from tune_loggers.outputs.export import export_results
    from tune_loggers.outputs.plot import plot_results
    from tune_loggers.outputs.ranking import parameter_importance, read_lineage, summarize_results
    from tune_loggers.outputs.report import report_results
    from tune_loggers.outputs.suggest import suggest_space
    from tune_loggers.outputs.sweeps import compare_trials, describe_trial, list_sweeps
    from tune_loggers.outputs.table import tabulate_results
    from tune_loggers.outputs.trials import list_metrics, read_results, read_trials
    from tune_loggers.reading.tensors import TensorReader
    from tune_loggers.writers.summary_writer import SummaryWriter
    from tune_loggers.writers.tensor_writer import TensorWriter

__version__ = "0.1.0"

__all__ = [
    "LOGGERS",
    "CSVLogger",
    "CSVLoggerCallback",
    "DistributedWriter",
    "JsonLogger",
    "JsonLoggerCallback",
    "Logger",
    "Mode",
    "Row",
    "Run",
    "SummaryWriter",
    "TF2Logger",
    "TF2LoggerCallback",
    "TensorBoardServer",
    "TensorReader",
    "TensorWriter",
    "TrainLoggerCallback",
    "Trainable",
    "UnifiedLogger",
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

# Each name loads on first use, so that nobody waits for Ray, pandas or torch without needing them.
_MODULES = {
    "board": ["TensorBoardServer"],
    "creator": ["tf2_logger_creator_factory"],
    "integrations.callbacks": ["CSVLoggerCallback", "JsonLoggerCallback", "TF2LoggerCallback", "logger_callbacks"],
    "integrations.distributed": ["DistributedWriter"],
    "integrations.train": ["TrainLoggerCallback"],
    "integrations.trainable": ["Trainable", "attach"],
    "loggers.base": ["Logger"],
    "loggers.csv": ["CSVLogger"],
    "loggers.json": ["JsonLogger"],
    "core.flatten": ["Row", "to_tf_values"],
    "loggers.run": ["Run"],
    "loggers.tf2": ["TF2Logger"],
    "loggers.unified": ["LOGGERS", "UnifiedLogger"],
    "outputs.export": ["export_results"],
    "outputs.report": ["report_results"],
    "outputs.sweeps": ["compare_trials", "describe_trial", "list_sweeps"],
    "outputs.suggest": ["suggest_space"],
    "outputs.table": ["tabulate_results"],
    "outputs.trials": ["list_metrics", "read_results", "read_trials"],
    "outputs.plot": ["plot_results"],
    "outputs.ranking": ["parameter_importance", "read_lineage", "summarize_results"],
    "writers.summary_writer": ["SummaryWriter"],
    "formats.tensors.records": ["Mode"],
    "reading.tensors": ["TensorReader"],
    "writers.tensor_writer": ["TensorWriter"],
    "storage.uploaded": ["_connected"],  # Pickles of loggers in a bucket name it.
}

# A pickle names the module that a class or function was in when it was made. These have moved, and
# this package answers for them, since it has every public name.
_FORMER_MODULES = ["loggers.summaries", "reading.export", "reading.plot", "reading.summary"]
_FORMER_MODULES += ["writers.tensor_format", "writers.tensor_reader", "storage.mirror"]
_FORMER_MODULES += ["outputs.importance", "outputs.lineage", "outputs.summary", "reading.results"]
sys.modules.update({f"{__name__}.{module}": sys.modules[__name__] for module in _FORMER_MODULES})

if not TYPE_CHECKING:  # A type checker would take this as leave to import any name at all.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
