"""The files of tools other than Ray: what they are called, how they are parsed, and which are no trial's curve."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import itemgetter
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, has_column
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8, from_json, ignore
from tune_loggers.core.names import EVENTS, PARAMS_JSON, PROGRESS_FILE, RESULT_FILE, is_event_file
from tune_loggers.core.values import Simplifier
from tune_loggers.formats.events.records import HEADER_SIZE, header


class LogFormat(NamedTuple):
    #: The name of Ray's file in the same format, such as ``progress.csv``. That file's parser reads it.
    like: str
    #: Converts the whole text to that format first, if that is needed.
    convert: Callable[[bytes], bytes] | None = None


def _monitor_as_csv(text: bytes) -> bytes:
    """The episodes of one or more files of Stable-Baselines3, in order of time.

    A file begins with a comment that has its start time. A run that appends to it may repeat the comment and header.
    """
    header, started, episodes = b"r,l,t\n", 0.0, list[tuple[float, bytes]]()
    for line in filter(bytes.strip, text.splitlines(keepends=True)):
        if line.startswith(b"#{"):
            started = float(found[1]) if (found := re.search(rb'"t_start": *([\d.]+)', line)) else started
        elif not episodes and not re.match(rb"\s*-?\d", line):
            header = line
        elif line != header:
            seconds = re.match(rb"[^,]*,[^,]*,([\d.]+)", line)
            episodes.append((started + float(seconds[1]) if seconds else math.inf, line.rstrip() + b"\n"))
    return header + b"".join(line for _, line in sorted(episodes, key=itemgetter(0)))


def _document_as_lines(text: bytes) -> bytes:
    """A JSON list of results, or the one that Hugging Face's ``Trainer`` keeps in its state."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is neither one JSON document nor an object on each line ({error})") from None
    results = document.get("log_history") if isinstance(document, dict) else document
    if not (isinstance(results, list) and all(isinstance(result, dict) for result in results)):
        raise UnreadableError("it seems to be one JSON document, such as a config, and has no list of results")
    return "".join(f"{json.dumps(result)}\n" for result in results).encode()


_CSV = LogFormat(PROGRESS_FILE)
_JSON_LINES = LogFormat(RESULT_FILE)
_DOCUMENT = LogFormat(RESULT_FILE, _document_as_lines)

TRAINER_STATE, MONITOR = "trainer_state.json", "monitor.csv"
#: The logs that make a directory a trial, best first. Beside one of the `CONFIGS`, so does a lone file of any name.
LOGS = {
    "metrics.csv": _CSV,  # Lightning
    "metrics.jsonl": _JSON_LINES,
    TRAINER_STATE: _DOCUMENT,  # Hugging Face
    "progress.json": _JSON_LINES,  # Stable-Baselines3, whose progress.csv has Ray's name
    MONITOR: LogFormat(PROGRESS_FILE, _monitor_as_csv),  # Stable-Baselines3; also 0.monitor.csv
}
#: People give this name to their own tables too, so it is a log only beside a config.
LOGS_BESIDE_A_CONFIG = ("results.csv",)  # Ultralytics
LIGHTNINGS_CONFIG, HYDRA = "hparams.yaml", ".hydra/config.yaml"
#: The first of these that is not empty is the config of a run without ``params.json``.
CONFIGS = (LIGHTNINGS_CONFIG, "args.yaml", "config.yaml", "config.yml", HYDRA, "config.json")
#: The RL Zoo has both, in a directory that is named by the environment.
ZOOS_CONFIGS = ("args.yml", "config.yml")
TRAINERS_ARGUMENTS, SEED = "training_args.bin", "seed"

#: What people call the directory of one logger inside a job's folder.
LOGGERS_FOLDER = re.compile(r"(?i)tensorboard|(?<![a-z])(tb|tboard|events|summar(y|ies))(?![a-z])")

#: Formats that are not read: a file that shows each, and how to get a log from it.
_NOT_READ = {
    "MLflow's": (r"meta\.yaml|mlflow\.db", "MlflowClient().get_metric_history(run_id, key)"),
    "W&B's": (r".+\.wandb|wandb-summary\.json", "wandb.Api().run(path).scan_history()"),
    "Sacred's": (r"cout\.txt", "the steps and values in its metrics.json"),
}

#: Tables with a row for each trial, by some of their columns.
_TABLES_OF_TRIALS = {
    "Optuna's": {"number", "datetime_start", "state"},
    "MLflow's": {"run_id", "experiment_id", "artifact_uri"},
    "W&B's": {"Name", "State", "Runtime"},
    "Tune's": {"trial_id", "logdir"},
}
#: Other files, by how they begin.
_NO_LOGS = {
    "a Parquet file": rb"PAR1",
    "a workbook, or another zip file": rb"PK\x03\x04",
    "a gzip file": rb"\x1f\x8b",
    "a pickle": rb"\x80[\x02-\x05]",
    "an SQLite database": rb"SQLite format",
    "one of MLflow's metric files": rb"\d{13} \S+ \d+\s*(\n|$)",
}

TRAINER_CHECKPOINT = re.compile(r"checkpoint-(?P<step>\d+)")


def configs_among(files: Collection[str]) -> list[str]:
    """The config files, best first. A ``config.json`` beside Hugging Face's ``training_args.bin`` is the model's."""
    names = [name for name in CONFIGS if name in files and (name != "config.json" or TRAINERS_ARGUMENTS not in files)]
    return names + [name for name in files if name.partition("/")[2] in ZOOS_CONFIGS]


def refuse_unread_format(folder: str, files: Collection[str]) -> None:
    for whose, (pattern, source) in _NOT_READ.items():
        if any(re.fullmatch(pattern, name) for name in files):
            raise UnreadableError(
                f"{folder} is in {whose} format, which is not read. For each run, write a directory with a "
                f"config.json and a metrics.csv that has a step column, from {source}."
            )


def kind_of(name: str) -> str:
    """The name that a file would have in `LOGS`."""
    return MONITOR if name.endswith(f".{MONITOR}") else name.rpartition("/")[2]


def other_logs(files: Collection[str]) -> list[str]:
    """The likeliest logs in a directory without Ray's. If there are several, they are monitor files or ambiguous."""
    has_config, has_events = bool(configs_among(files)), any(map(is_event_file, files))
    if has_events and not has_config:  # The file is then more likely a user's own table.
        return []
    for kind in (*LOGS, *LOGS_BESIDE_A_CONFIG) if has_config else LOGS:
        if found := [name for name in files if kind_of(name) == kind]:
            return found
    if has_events or not (has_config or PARAMS_JSON in files):
        return []
    return [name for name in files if name.endswith((".csv", ".tsv", ".jsonl", ".ndjson"))]


def format_of(name: str, start: bytes) -> LogFormat:
    """The format of a file whose name is not among the `LOGS`, judged by its first bytes."""
    if name.lower().endswith((".yaml", ".yml")):
        raise UnreadableError("it seems to be a config; give the directory that it shares with a log")
    if start[:HEADER_SIZE] == header(int.from_bytes(start[:8], "little")):
        return LogFormat(EVENTS)
    if what := next((what for what, pattern in _NO_LOGS.items() if re.match(pattern, start)), None):
        raise UnreadableError(f"it is not a CSV, JSON Lines or event file, and seems to be {what}")
    text = as_utf8(start, ignore).lstrip()
    if b"\0" in text.partition(b"\n")[0]:
        raise UnreadableError("it is not a CSV, JSON Lines or event file")
    if re.match(rb"\[\s*\{|\{\s*\n", text):
        return _DOCUMENT
    if text.startswith(b"#{"):
        return LOGS[MONITOR]
    return _JSON_LINES if text.startswith(b"{") or name.lower().endswith((".json", ".jsonl", ".ndjson")) else _CSV


def check_is_one_curve(names: Collection[str], table: pa.Table) -> None:
    """Raise if a file is not one trial's log. ``names`` are all its columns, and ``table`` has some of them."""
    advice = "give the directory with the trials' own logs"
    for whose, columns in _TABLES_OF_TRIALS.items():
        if columns.issubset(names):
            raise UnreadableError(f"it seems to be {whose} table of trials, with a row for each; {advice}")
    names_trials = has_column(table, TRIAL) and table[TRIAL].type == pa.string()
    if STEP in names and names_trials and len(table[TRIAL].unique()) > 1:
        raise UnreadableError(f"it seems to be an export of several trials; {advice}")
    if any("." in name for name in names) and all(re.fullmatch(r"[-+.\de]+( \(\d+\))?", name) for name in names):
        raise UnreadableError("its first line holds numbers, so it seems to have no header")


def _value_of_call(function: str, arguments: list[Any]) -> Any:
    """The plain value that a call in a YAML file would make, or else its arguments."""
    with suppress(LookupError, TypeError, ValueError):
        if function.startswith("pathlib."):
            return str((PureWindowsPath if "Windows" in function else PurePosixPath)(*arguments))
        if function == "collections.OrderedDict":
            return dict(*arguments)
        if function.startswith("numpy.") and function.endswith(".scalar"):
            dtype, data = arguments
            return np.frombuffer(data, dtype["state"][1] + dtype["args"][0])[0].item()
    return arguments


def read_config(name: str, data: bytes, warn: Warn) -> dict[str, Any]:
    """Parse a config file, which is JSON or YAML according to its name."""
    language, kind, parse = ("JSON", "object", from_json) if name.endswith(".json") else ("YAML", "mapping", _from_yaml)
    text = as_utf8(data, warn)
    try:
        config = parse(text)
    except ValueError as error:
        raise UnreadableError(f"it is not valid {language} ({error}), so its config is left out") from None
    if not isinstance(config, dict):
        raise UnreadableError(f"it is not a {language} {kind}, so its config is left out")
    return config


def _from_yaml(text: bytes) -> Any:
    """Lightning dumps any Python object. None is built here: each becomes the plain data that describes it."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def describe(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            fields = loader.construct_mapping(node, deep=True)
            return fields.get("dictitems", fields)  # A subclass of dict has its items there.
        if isinstance(node, yaml.SequenceNode):
            return _value_of_call(tag.rpartition(":")[2], loader.construct_sequence(node, deep=True))
        return node.value or tag.rpartition(":")[2]  # A class or function has only its name.

    Loader.add_multi_constructor("", describe)
    # PyYAML follows YAML 1.1, where 3e-05 is text. To YAML 1.2, to Hydra and to people, it is a number.
    with_exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", with_exponent, list("-+.0123456789"))
    try:
        return Simplifier().plain(yaml.load(text, Loader) or {})
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
