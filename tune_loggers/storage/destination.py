"""Choose between writing to a directory in place, and uploading a local copy to it.

Uploading is imported on use, so that logging to a local disk loads neither pyarrow nor a thread.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tune_loggers.core.names import is_of_this_run
from tune_loggers.core.problems import Problems
from tune_loggers.storage import files
from tune_loggers.storage.location import Location, locate
from tune_loggers.storage.paths import is_uri
from tune_loggers.storage.store import can_append, check_writable

if TYPE_CHECKING:
    from tune_loggers.storage.resume import NameFilter
    from tune_loggers.storage.uploaded import UploadedDirectory


def checked_destination(path: str, filesystem: Any) -> Location | None:
    """Where to upload to, or None for a local directory that can be written in place. Raises if neither works."""
    if filesystem is None and not is_uri(path):
        files.make_writable(path)
        if can_append(path):
            return None
        from pyarrow.fs import LocalFileSystem

        filesystem = LocalFileSystem()
    location = locate(path, filesystem)
    assert location is not None
    check_writable(location)
    return location


def open_uploaded(
    location: Location, problems: Problems, upload_every: float, wanted: NameFilter | None
) -> UploadedDirectory:
    """A local copy of a stored directory, with the ``wanted`` files. None says that its name is new."""
    from tune_loggers.storage.uploaded import UploadedDirectory

    directory = UploadedDirectory(location, problems, upload_every, wanted or is_of_this_run)
    try:
        if wanted:
            directory.resume()
        else:
            directory.start_empty()
    except OSError as error:
        directory.abandon()
        raise OSError(f"Cannot fetch the run in {location} to continue it: {error}") from None
    return directory
