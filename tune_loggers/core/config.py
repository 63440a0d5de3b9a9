"""A config as it is logged: its plain, masked copy, and the cells of its row in TensorBoard's HParams table."""

from __future__ import annotations

import math
import pickle
import zlib
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from types import FunctionType, SimpleNamespace
from typing import Any

from tune_loggers.core.flatten import Row, flatten, flatten_plain, plain_result
from tune_loggers.core.json_text import to_json, to_params_json
from tune_loggers.core.names import CONFIG
from tune_loggers.core.problems import raise_if_from_signal
from tune_loggers.core.secrets import WELL_KNOWN_HINT, Secrets
from tune_loggers.core.values import ADDRESS, Simplifier, describe

_Memo = dict[int, tuple[int, Any]]
HParam = bool | float | str

MAX_CELL_CHARS = 200
AS_TEXT = " (text)"


class Config:
    """A plain, masked copy of a config as it was at one moment. `matches` needs ``with_fingerprint``."""

    def __init__(self, given: Any, secrets: Secrets, with_fingerprint: bool = False) -> None:
        simplifier = Simplifier()
        plain = simplifier.plain({} if given is None else given)
        self._unmasked = plain if isinstance(plain, dict) else {"value": plain}
        self.plain: dict[str, Any] = secrets.masked_config(self._unmasked)
        #: What had to be left out or renamed.
        self.notes = [f"In the config: {note}" for note in simplifier.notes]
        # A config with notes may be beyond a limit, and pickling it might never end.
        self._fingerprint = _Fingerprint(given) if with_fingerprint and not self.notes else None

    @cached_property
    def json(self) -> bytes:
        return to_json(self.plain)

    def with_masks(self, given: Any) -> Any:
        """The user's own config, in which each part that holds a credential is replaced by its plain, masked copy."""
        return _with_masks(given, self._unmasked, self.plain)

    def is_like(self, other: Config) -> bool:
        """Whether the two agree, whatever the order of their keys and the addresses in their descriptions."""
        own, others = (ADDRESS.sub("", to_params_json(config.plain).decode()) for config in (self, other))
        return own == others

    def matches(self, given: Any) -> bool:
        """Whether ``given`` holds the same now. It is read afresh, since a dict may be changed in place."""
        return self._fingerprint is not None and self._fingerprint.matches(given)


def flatten_apart_from_config(result: Mapping[Any, Any], last_config: Config | None, secrets: Secrets) -> Row:
    """Like `flatten`, but the result's config becomes ``row.config``, and credentials are masked.

    The row's own value for ``config`` is None. RLlib repeats hundreds of settings in every result, so the config is
    walked only if it differs from ``last_config``.
    """
    if type(result) is not dict:
        result = plain_result(result, simplifier := Simplifier())
        row = flatten_apart_from_config(result, last_config, secrets)
        row.notes = simplifier.notes + row.notes
        return row
    given = result.get(CONFIG)
    if given is None or not (isinstance(given, (dict, Mapping)) or hasattr(type(given), "to_dict")):
        row = flatten(result)
    else:
        row = flatten({**result, CONFIG: None})
        if last_config and last_config.matches(given):
            row.config = last_config
        else:
            row.config = Config(given, secrets, with_fingerprint=True)
            row.notes = row.notes + row.config.notes
    may_be_anywhere = secrets.found or (row.others and _has_well_known_hint(row.others))
    for leaf in row.shape.other_leaves if may_be_anywhere else row.shape.suspect_leaves:
        if type(row.others[leaf.slot]) in (str, list):
            row.others[leaf.slot] = secrets.masked_result(row.others[leaf.slot], leaf.tag)
    return row


def _has_well_known_hint(values: list[Any]) -> bool:
    """Whether a text may hold a well-known kind of token. Ray's own texts, such as its date, are too short to check."""
    return any([WELL_KNOWN_HINT.search(value) for value in values if type(value) is str and len(value) > 19])  # noqa: C419


def _with_masks(given: Any, unmasked: Any, masked: Any) -> Any:
    if masked is unmasked:
        return given
    if type(given) is dict and len(given) == len(masked):  # The plain copy has the keys in the same order.
        return dict(zip(given, map(_with_masks, given.values(), unmasked.values(), masked.values()), strict=True))
    return masked


class _Fingerprint:
    """Detects a changed config by comparing pickles, which are quick to make and, unlike ``==``, tell 1 from True.

    The pickles are never loaded.
    """

    def __init__(self, given: Any) -> None:
        self._constants: _Memo = {id(tuple): (0, tuple)}
        self._idle: list[_Pickler] = []  # A pickler in use is removed, since a signal handler may log meanwhile.
        first = _Pickler(self._constants)
        first.dumps(given)
        self._constants = first.constants
        self._bytes = _Pickler(self._constants).dumps(given)

    def matches(self, given: Any) -> bool:
        pickler = self._idle.pop() if self._idle else _Pickler(self._constants)
        if self._bytes is None or pickler.dumps(given) != self._bytes:
            return False
        self._idle.append(pickler)
        return True


class _Pickler(pickle.Pickler):
    """Replaces each object that is not plain data by its logged form, so that no user's object is pickled."""

    def __init__(self, constants: _Memo) -> None:
        """``constants`` presets pickle's memo, so each of them is written as an index, without calling Python code."""
        self._chunks: list[bytes] = []
        super().__init__(SimpleNamespace(write=self._chunks.append))
        self.fast = True  # It need not remember which other parts are the same object.
        self.memo = constants
        #: The given ones, plus the classes and enum members met since. Every copy of a config shares those objects.
        self.constants = constants.copy()

    def dumps(self, value: Any) -> bytes | None:
        self._chunks.clear()
        try:
            self.dump(value)
        except Exception as error:  # such as for a config that is nested too deeply
            raise_if_from_signal(error)
            return None
        return b"".join(self._chunks)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType:  # A lambda is another object in each result that a worker sends.
            return tuple, (describe(value),)
        if isinstance(value, (type, Enum)):
            self.constants.setdefault(id(value), (len(self.constants), value))
        plain = Simplifier().plain(value)
        return tuple, ([plain.dtype.str, plain.shape, plain.tobytes()] if hasattr(plain, "dtype") else [[plain]],)


def config_cells(config: dict[str, Any]) -> dict[str, Any]:
    """A plain config as booleans, numbers and text, by flat key. None is left out: TensorBoard cannot sort it."""
    cells: dict[str, Any] = {}
    for key, value in flatten_plain(config).items():
        if isinstance(value, (bool, float)) or (isinstance(value, int) and abs(value) < 2**1023):
            cells[key] = value
        elif value is not None:
            cells[key] = _text(value)
    return cells


class HParamColumns:
    """Keeps each column of a sweep to one type, since TensorBoard cannot sort a mixed one.

    A run's row can never be rewritten. So a column that is known to be mixed before its first row
    is text throughout, and a value that turns up too late for that goes to ``<key> (text)``.

    >>> columns = HParamColumns()
    >>> columns.fit({"batch": 32}), columns.fit({"batch": "auto"})
    ({'batch': 32}, {'batch (text)': 'auto'})
    """

    def __init__(self) -> None:
        self.written: dict[str, str] = {}
        self._expected: dict[str, str] = {}

    def expect(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Look ahead at rows that are still to be written."""
        for cells in rows:
            for key, value in cells.items():
                kind = _kind(value)
                if kind and self._expected.setdefault(key, kind) != kind:
                    self._expected[key] = "text"

    def fit(self, cells: Mapping[str, Any]) -> dict[str, HParam]:
        """The row as it should be written."""
        row: dict[str, HParam] = {}
        for key, value in cells.items():
            kind = _kind(value)
            column = self.written.setdefault(key, self._expected.get(key) or kind or "number")
            if column == kind:
                row[key] = value
            else:
                row[key if column == "text" else key + AS_TEXT] = str(value)
        return row


def _kind(value: Any) -> str | None:
    if isinstance(value, (bool, str)):
        return "flag" if isinstance(value, bool) else "text"
    return "number" if math.isfinite(value) else None  # NaN and infinity fit no numeric column


def _text(value: Any) -> str:
    if getattr(value, "size", 0) > 1000:
        value = f"array of shape {value.shape}, checksum {zlib.crc32(value.tobytes()):08x}"
    text = value if isinstance(value, str) else to_json(value).decode()
    if len(text) > MAX_CELL_CHARS:  # The checksum keeps different values different.
        return f"{text[: MAX_CELL_CHARS - 12]}... {zlib.crc32(text.encode()):08x}"
    return text
