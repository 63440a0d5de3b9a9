"""What a run is for and where it came from, as its record's ``described`` entries have it."""

from __future__ import annotations

import os
import posixpath
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypedDict

from tune_loggers.core.names import RECORD_FILE
from tune_loggers.core.origin import Origin, this_launch
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.record import DESCRIBED, HOLDS_A_CREDENTIAL, Record
from tune_loggers.storage.directory import Directory

# By a sweep's path and a diff's id: the directory name of the run whose record holds that diff.
_diff_holders: dict[tuple[str, str], str] = {}


class Description(TypedDict, total=False):
    """Plain data, since creators and callbacks are pickled with it."""

    metric: Any
    mode: Any
    search_space: dict[str, Any]
    inexact_keys: list[str]
    #: How the process that made it was started. Without this key, no origin is recorded.
    launch: dict[str, Any] | None


def checked_description(metric: Any, mode: Any, origin: Any, mask_secrets: bool = True) -> Description:
    """From the arguments of these names."""
    if metric is not None and not (isinstance(metric, str) and metric):
        raise ValueError(f"'metric' must be the flat name of a metric, such as 'eval/loss', not {metric!r}.")
    if mode not in ("min", "max", None):
        raise ValueError(f"'mode' must be 'min' or 'max', not {mode!r}.")
    if not isinstance(origin, bool):
        raise TypeError(f"'origin' must be True or False, not {origin!r}.")
    description: Description = {"launch": this_launch(mask_secrets)} if origin else {}
    if metric:
        description["metric"] = metric
    if mode:
        description["mode"] = mode
    return description


def origin_fields(origin: Origin, directory: Directory, earlier: Iterable[Record], secrets: Secrets) -> dict[str, Any]:
    """A sweep's first run holds the diff, and the others name that run. An ``earlier`` record may know of one."""
    fields = dict(origin.fields)  # first, since git's thread completes it last
    diff, with_credentials = secrets.masked_diff(origin.diff or b"")
    if left_out := origin.left_out | dict.fromkeys(with_credentials, HOLDS_A_CREDENTIAL):
        fields["left_out"] = left_out
    if not diff:
        return fields | {"diff": None if origin.diff is None else ""}
    sweep, own_name = posixpath.split(directory.stored_at.replace(os.sep, "/"))
    fields["diff_id"] = diff_id = f"{zlib.crc32(diff):08x}{len(diff):x}"
    if (sweep, diff_id) not in _diff_holders:
        known = (entry.get("origin", {}) for record in earlier for entry in record.of_kind(DESCRIBED))
        _diff_holders[sweep, diff_id] = next((one["diff_in"] for one in known if one.get("diff_id") == diff_id), "")
    holder = _diff_holders[sweep, diff_id]
    is_local = directory.stored_at == directory.path
    if holder and not (is_local and not os.path.exists(os.path.join(sweep, holder, RECORD_FILE))):
        return fields | {"diff_in": holder}
    _diff_holders[sweep, diff_id] = fields["diff_in"] = own_name
    try:
        return fields | {"diff": diff.decode()}
    except UnicodeDecodeError:
        return fields | {"diff": diff.decode("latin-1"), "diff_encoding": "latin-1"}


def records_in(directories: Iterable[str]) -> Iterable[Record]:
    for directory in directories:
        with suppress(OSError, ValueError), open(os.path.join(directory, RECORD_FILE), "rb") as stream:
            yield Record(stream.read())
