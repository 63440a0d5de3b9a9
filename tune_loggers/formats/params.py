"""``params.json`` and ``params.pkl``."""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

from tune_loggers.core.json_text import to_params_json
from tune_loggers.core.names import PARAMS_JSON, PARAMS_PICKLE
from tune_loggers.core.problems import ignoring
from tune_loggers.core.values import MAX_DEPTH, describe
from tune_loggers.storage import files
from tune_loggers.storage.append import RetryBuffer
from tune_loggers.storage.directory import Directory


def read_params(directory: Directory) -> Any:
    """What ``params.json`` holds, or None."""
    with ignoring(OSError, ValueError, RecursionError), open(directory.file(PARAMS_JSON), "rb") as stored:
        return json.load(stored)
    return None


class ParamsFiles:
    """Keeps both files at the latest config. All but `sync` need the directory's lock."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._problems = directory.problems
        self._contents: dict[str, bytes] = {}
        self.retries: RetryBuffer[None] = RetryBuffer(
            f"the params in {directory.path}", self._replace_both, self._problems
        )

    def write(self, config: Any, plain: dict[str, Any]) -> None:
        self._contents = {PARAMS_JSON: to_params_json(plain), PARAMS_PICKLE: self._pickle(config, plain)}
        self.write_again()

    def write_again(self) -> None:
        if self.retries.held:  # The held write takes the latest contents.
            self.retries.retry()
        elif self._contents:
            self.retries.send(None, 0)

    def retry(self) -> None:
        self.retries.retry()

    def _replace_both(self, _: None) -> None:
        for name, content in self._contents.items():
            self._directory.replace(name, [content])

    def sync(self) -> None:
        for name in self._contents:
            files.sync(self._directory.file(name))

    def _pickle(self, config: Any, plain: dict[str, Any]) -> bytes:
        if pickled := _pickled(config) or _pickled(self._picklable(config, "config", ())):
            return pickled
        # Each part can be pickled, but together they are nested too deeply.
        self._problems.report(f"The config cannot be pickled; {PARAMS_PICKLE} has what {PARAMS_JSON} has.")
        return _pickled(plain)

    def _picklable(self, value: Any, path: str, ancestors: tuple[int, ...]) -> Any:
        """A copy with text in place of just the parts that cannot be pickled."""
        if _pickled(value):
            return value
        if id(value) not in ancestors and len(ancestors) < MAX_DEPTH:
            ancestors = (*ancestors, id(value))
            parts = _parts(value)
            if isinstance(parts, dict):
                return {
                    self._picklable(key, path, ancestors): self._picklable(part, f"{path}/{describe(key)}", ancestors)
                    for key, part in parts.items()
                }
            if parts is not None:
                return type(parts)(self._picklable(item, path, ancestors) for item in parts)
        self._problems.report(f"{path!r} cannot be pickled; {PARAMS_PICKLE} has its description instead.")
        return describe(value)


class _PlainPickler(pickle.Pickler):
    """Gives up at anything but Python's own data. For that it writes what cloudpickle would, which is slow to load."""

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


def _pickled(value: Any) -> bytes:
    with ignoring(Exception):
        _PlainPickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return pickled.getvalue()
    import cloudpickle

    with ignoring(Exception):
        return bytes(cloudpickle.dumps(value))
    return b""


def _parts(value: Any) -> Any:
    """A plain dict, list or tuple of what a container holds, or None."""
    with ignoring(Exception):
        value = value.to_dict()
    with ignoring(Exception):  # Even isinstance can raise, as it does for a dead weak proxy.
        if isinstance(value, Mapping):
            return dict(value.items())
        if isinstance(value, (list, tuple)):
            return list(value) if isinstance(value, list) else tuple(value)
    return None
