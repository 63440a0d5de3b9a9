"""Choose between writing to a directory in place, and publishing a local copy to it.

Publishing is imported on use, so that logging to a local disk loads neither pyarrow nor a thread.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tune_loggers.core.names import is_of_this_run
from tune_loggers.core.problems import Problems
from tune_loggers.storage import files
from tune_loggers.storage.append import AppendFile
from tune_loggers.storage.paths import is_uri

if TYPE_CHECKING:
    from tune_loggers.storage.location import Location
    from tune_loggers.storage.mirror import Mirror
    from tune_loggers.storage.takeover import NameFilter

#: TensorBoard's list of a directory's embeddings, to which every writer adds.
PROJECTOR_CONFIG = "projector_config.pbtxt"


def checked_destination(path: str, filesystem: Any) -> Location | None:
    """Where to publish to, or None for a local directory that can be written in place. Raises if neither works."""
    if filesystem is None and not is_uri(path):
        files.make_writable(path)
        if _can_append(path):
            return None
        from pyarrow.fs import LocalFileSystem

        filesystem = LocalFileSystem()
    from tune_loggers.storage.location import locate
    from tune_loggers.storage.store import check_writable

    location = locate(path, filesystem)
    assert location is not None
    check_writable(location)
    return location


def open_mirror(location: Location, problems: Problems, upload_every: float, wanted: NameFilter | None) -> Mirror:
    """A local copy of a stored directory, with the ``wanted`` files. None says that its name is new."""
    from tune_loggers.storage.mirror import Mirror

    mirror = Mirror(location, problems, upload_every, wanted or is_of_this_run)
    try:
        if wanted:
            mirror.takeover.connect()
        else:
            mirror.takeover.start_empty()
    except OSError as error:
        mirror.abandon()
        raise OSError(f"Cannot fetch the run in {location} to continue it: {error}") from None
    return mirror


@lru_cache(maxsize=64)
def _can_append(directory: str) -> bool:
    """False on a mounted bucket whose files cannot be opened again for writing."""
    probe = os.path.join(directory, f".probe-{os.urandom(4).hex()}.tmp")
    try:
        with open(probe, "wb") as stream:
            stream.write(b"x")
    except OSError:
        return True  # Logging meets the same error, and reports it.
    try:
        AppendFile(probe, 1).append(b"x")
    except OSError as error:
        return error.errno not in files.REFUSALS
    finally:
        with suppress(OSError):
            os.remove(probe)
    return True
