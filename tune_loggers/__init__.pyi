# The public names. `__init__.py` loads each on first use, and type checkers read them here.

from .board import TensorBoardServer as TensorBoardServer
from .core.flatten import Row as Row
from .core.flatten import to_tf_values as to_tf_values
from .creator import tf2_logger_creator_factory as tf2_logger_creator_factory
from .formats.tensors import Mode as Mode
from .functions import add_note as add_note
from .functions import compare_trials as compare_trials
from .functions import describe_trial as describe_trial
from .functions import export_results as export_results
from .functions import list_metrics as list_metrics
from .functions import list_sweeps as list_sweeps
from .functions import parameter_importance as parameter_importance
from .functions import plot_results as plot_results
from .functions import read_lineage as read_lineage
from .functions import read_results as read_results
from .functions import read_trials as read_trials
from .functions import report_results as report_results
from .functions import suggest_space as suggest_space
from .functions import summarize_results as summarize_results
from .functions import tabulate_results as tabulate_results
from .integrations.callbacks import CSVLoggerCallback as CSVLoggerCallback
from .integrations.callbacks import JsonLoggerCallback as JsonLoggerCallback
from .integrations.callbacks import TF2LoggerCallback as TF2LoggerCallback
from .integrations.callbacks import logger_callbacks as logger_callbacks
from .integrations.confirm_search import ConfirmSearch as ConfirmSearch
from .integrations.distributed import DistributedWriter as DistributedWriter
from .integrations.train import TrainLoggerCallback as TrainLoggerCallback
from .integrations.trainable import Trainable as Trainable
from .integrations.trainable import attach as attach
from .loggers.base import Logger as Logger
from .loggers.base import Run as Run
from .loggers.csv import CSVLogger as CSVLogger
from .loggers.json import JsonLogger as JsonLogger
from .loggers.tf2 import TF2Logger as TF2Logger
from .loggers.unified import LOGGERS as LOGGERS
from .loggers.unified import UnifiedLogger as UnifiedLogger
from .reading.tensors import TensorReader as TensorReader
from .sweep import Sweep as Sweep
from .writers.summary_writer import SummaryWriter as SummaryWriter
from .writers.tensor_writer import TensorWriter as TensorWriter

__version__: str
