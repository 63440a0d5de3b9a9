"""``result.json``: a flattened result as one line of JSON, nested as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from orjson import dumps

from tune_loggers.core.flatten import Plans, Row, Shape, picker
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG, CSV_FIELDNAMES, RESULT_FILE
from tune_loggers.formats.json.writer import JsonLines
from tune_loggers.formats.steps import AxisRecorder
from tune_loggers.loggers.base import Logger, Run

_SIMPLE = frozenset({str, bool, type(None)})


@dataclass(slots=True)
class _LineFormat:
    line: bytes  # keys and punctuation, with %b for each value
    pick: Callable[[Sequence[bytes]], tuple[bytes, ...]]
    config_position: int


class JsonLogger(Logger):
    """Writes each whole result as a line of ``result.json``, and ``params.json`` and ``params.pkl``.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        live = run._run
        self.__run = live
        self.__file = live.directory.lock.holding(JsonLines, live.directory, RESULT_FILE)
        self.__axis = AxisRecorder(partial(live.record.add, files=[RESULT_FILE]), live.directory)
        self.__formats = Plans(lambda shape: shape.shared(_line_format))
        live.track(self, RESULT_FILE, self.__file.count)
        live.write_params(self.config)

    _on_unpickled = on_open

    def on_row(self, row: Row) -> None:
        line_format = self.__formats[row.shape]
        texts = row.texts()[0]
        if row.others:
            others = row.others if row.for_text is row.others else map(row.for_text.__getitem__, range(len(row.others)))
            texts = texts + [dumps(value) if type(value) in _SIMPLE else to_json(value) for value in others]
            if row.config is not None:
                texts[line_format.config_position] = row.config.json
        line = line_format.line % line_format.pick(texts)
        self.__axis.follow(row, True, True)
        self.__file.send(line, len(line))

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.write_params(config)

    def flush(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__file.retry), self.__file.sync, super().flush)

    def close(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__file.close), super().close)


def _line_format(shape: Shape) -> _LineFormat:
    positions = []

    def text(node: dict[str, Any] | int) -> bytes:
        if isinstance(node, int):
            positions.append(shape.position(shape.leaves[node]))
            return b"%b"
        return b"{%b}" % b",".join(dumps(key).replace(b"%", b"%%") + b":" + text(child) for key, child in node.items())

    line = text({key: child for key, child in shape.tree.items() if key != CSV_FIELDNAMES}) + b"\n"
    config = shape.by_tag.get(CONFIG)
    return _LineFormat(line, picker(positions, len(shape.leaves)), shape.position(config) if config else -1)
