"""``params.json`` and ``params.pkl``."""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

from tune_loggers.core.config import Config
from tune_loggers.core.json_text import to_params_json
from tune_loggers.core.names import PARAMS_JSON, PARAMS_PICKLE
from tune_loggers.core.problems import ignoring
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import MAX_DEPTH, describe
from tune_loggers.storage.append import RetryBuffer
from tune_loggers.storage.directory import Directory, sync_file


def read_params(directory: Directory) -> Any:
    """What ``params.json`` holds, or None."""
    with ignoring(OSError, ValueError, RecursionError), open(directory.file(PARAMS_JSON), "rb") as stored:
        return json.load(stored)
    return None


class ParamsFiles:
    """Keeps the latest config in both files. Every method but `sync` needs the directory's lock."""

    def __init__(self, directory: Directory, secrets: Secrets) -> None:
        self._directory = directory
        self._secrets = secrets
        self._problems = directory.problems
        self._contents: dict[str, bytes] = {}
        self.retries = RetryBuffer(f"the params in {directory.path}", self._replace_both, self._problems)
        self.retry = self.retries.retry

    def write(self, given: Any, config: Config) -> None:
        """``config`` is the plain copy of the user's ``given`` one."""
        pickled = self._pickle(config.with_masks(given), config.plain)
        self._contents = {PARAMS_JSON: to_params_json(config.plain), PARAMS_PICKLE: pickled}
        self.write_again()

    def write_again(self) -> None:
        if self.retries.held:  # The held write takes the latest contents.
            self.retry()
        elif self._contents:
            self.retries.send(None, 0)

    def _replace_both(self, _: None) -> None:
        for name, content in self._contents.items():
            self._directory.replace(name, [content])

    def sync(self) -> None:
        for name in self._contents:
            sync_file(self._directory.file(name))

    def _pickle(self, config: Any, plain: dict[str, Any]) -> bytes:
        pickled = _pickled(config, self._secrets) or _pickled(self._picklable(config, "config", ()), self._secrets)
        if pickled:
            return pickled
        # Each part can be pickled, but together they are nested too deeply.
        self._problems.report(f"The config cannot be pickled; {PARAMS_PICKLE} has what {PARAMS_JSON} has.")
        return _pickled(plain, self._secrets)

    def _picklable(self, value: Any, path: str, ancestors: tuple[int, ...]) -> Any:
        """A copy with text in place of just the parts that cannot be pickled, or that hide a credential."""
        if _pickled(value, self._secrets):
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
        self._problems.report(
            f"{path!r} cannot be pickled, or holds a credential; {PARAMS_PICKLE} has its description instead."
        )
        return self._secrets.masked_text(describe(value))


class _PlainPickler(pickle.Pickler):
    """Pickles only built-in types, exactly as cloudpickle would. That spares most runs cloudpickle's slow import."""

    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError


def _pickled(value: Any, secrets: Secrets) -> bytes:
    """The pickle. Empty if that fails, or if an object in the value holds a credential, as an API client does."""
    with ignoring(Exception):
        _PlainPickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return pickled.getvalue()
    import cloudpickle

    class CheckingPickler(cloudpickle.Pickler):
        def persistent_id(self, part: Any) -> None:
            """Pickle calls this with everything that it writes, such as an object's attributes."""
            if type(part) is dict:
                texts = {k: v for k, v in part.items() if type(k) is type(v) is str and not k.startswith("__")}
                if secrets.masked_config(texts) is not texts:
                    raise pickle.PicklingError
            elif type(part) is str and secrets.masked_result(part, "") != part:
                raise pickle.PicklingError

    with ignoring(Exception):
        CheckingPickler(pickled := io.BytesIO()).dump(value)
        return pickled.getvalue()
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
