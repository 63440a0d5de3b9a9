"""``params.json`` and ``params.pkl``."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle

from tune_loggers.core.json_text import to_params_json
from tune_loggers.core.names import PARAMS_JSON, PARAMS_PICKLE
from tune_loggers.core.values import MAX_DEPTH, describe, plain_config
from tune_loggers.storage import files
from tune_loggers.storage.directory import RunDir


def checked_config(config: Any, run: RunDir) -> dict[str, Any]:
    """The config as plain data, with whatever had to be left out reported."""
    plain, notes = plain_config(config)
    for note in notes:
        run.problems.report(note)
    return plain


class ParamsFiles:
    """Keeps both files at the latest config."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._contents: dict[str, bytes] = {}
        #: The files that are out of date, until `retry` succeeds.
        self.unwritten: list[str] = []

    def write(self, config: Any) -> None:
        plain = checked_config(config, self._run)
        self._contents = {PARAMS_JSON: to_params_json(plain), PARAMS_PICKLE: self._pickle(config, plain)}
        self.write_again()

    def write_again(self) -> None:
        self.unwritten = list(self._contents)
        self.retry()

    def retry(self) -> None:
        for name in list(self.unwritten):
            try:
                self._run.replace(name, [self._contents[name]])
                self.unwritten.remove(name)
            except OSError as error:
                self._run.problems.report(f"Cannot write the params in {self._run.path}; will try again", error)

    def sync(self) -> None:
        self.retry()
        for name in self._contents:
            files.sync(self._run.file(name))

    def close(self) -> None:
        self.retry()
        if self.unwritten:
            self._run.problems.lost(f"{' and '.join(self.unwritten)} in {self._run.path} could not be written.")

    def _pickle(self, config: Any, plain: dict[str, Any]) -> bytes:
        if pickled := _pickled(config) or _pickled(self._picklable(config, "config", ())):
            return pickled
        # Each part can be pickled, but together they are nested too deeply.
        self._run.problems.report(f"The config cannot be pickled; {PARAMS_PICKLE} has what {PARAMS_JSON} has.")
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
        self._run.problems.report(f"{path!r} cannot be pickled; {PARAMS_PICKLE} has its description instead.")
        return describe(value)


def _pickled(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return b""


def _parts(value: Any) -> Any:
    """A plain dict, list or tuple of what a container holds, or None."""
    with suppress(Exception):
        value = value.to_dict()
    with suppress(Exception):  # Even isinstance can raise, as it does for a dead weak proxy.
        if isinstance(value, Mapping):
            return dict(value.items())
        if isinstance(value, (list, tuple)):
            return list(value) if isinstance(value, list) else tuple(value)
    return None
