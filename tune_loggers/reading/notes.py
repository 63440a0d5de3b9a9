"""Notes, tags and exclusions that people add to a trial or a sweep afterwards.

Each is a small file of its own, so no log is changed, and two people can add one at the same time, also in a bucket.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from tune_loggers.core.decoding import as_utf8, ignore
from tune_loggers.core.json_text import to_json
from tune_loggers.core.options import checked_tags
from tune_loggers.core.problems import log
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import valid_text
from tune_loggers.formats.json.writer import as_object
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.storage.directory import replace_file

_NAME = re.compile(r"note-\d+-[0-9a-f]+\.json")


class Note(NamedTuple):
    time: float
    text: str
    tags: list[str]
    #: True leaves the trials out of the answers, False takes them in again, and None does neither.
    exclude: bool | None
    is_of_sweep: bool = False


def is_note(name: str) -> bool:
    return name.startswith("note-") and bool(_NAME.fullmatch(name))


def write_note(folder: StoredPath, text: str, tags: Iterable[str], exclude: bool | None) -> None:
    if not isinstance(text, str) or exclude not in (True, False, None):
        raise TypeError(f"A note needs a text, and 'exclude' True, False or None; not {text!r} and {exclude!r}.")
    text, tags, secrets = text.strip(), checked_tags(tags), Secrets(folder.mask_secrets)
    if not text and (exclude or not (tags or exclude is False)):
        raise ValueError("Give the reason for the exclusion as the text." if exclude else "The note is empty.")
    # It must come after the earlier ones, also if this machine's clock is behind.
    now = max([time.time(), *(note.time + 0.001 for note in notes_in(folder))])
    fields = {"time": now, "text": secrets.masked_text(valid_text(text)), "tags": list(map(secrets.masked_text, tags))}
    name, data = f"note-{now:.0f}-{os.urandom(4).hex()}.json", to_json({"version": 1, **fields, "exclude": exclude})
    if folder.location:
        with folder.location.reaching() as filesystem, filesystem.open_output_stream(f"{folder.path}/{name}") as stream:
            stream.write(data)
    else:
        replace_file(f"{folder.path}/{name}", f"{folder.path}/.{name}.tmp", [data])


def notes_in(*folders: StoredPath, others: Iterable[Note] = ()) -> list[Note]:
    """The notes in these directories, which must have been listed, and any ``others``. The oldest comes first."""
    notes = list(others)
    for folder, name in [(one, name) for one in folders for name in filter(is_note, one.stamps)]:
        fields = as_object(as_utf8(folder.read(name), ignore)) or {}
        try:
            text, tags = Secrets(folder.mask_secrets).masked_text(str(fields["text"])), list(map(str, fields["tags"]))
            notes.append(Note(float(fields["time"]), text, tags, fields["exclude"]))
        except (KeyError, TypeError, ValueError):
            log.warning("%s cannot be read, so this note, and any exclusion in it, is ignored.", folder / name)
    return sorted(notes, key=lambda note: note.time)


def joined_texts(notes: Iterable[Note]) -> str | None:
    return "; ".join(note.text for note in notes if note.text) or None


def exclusion_in(notes: Iterable[Note]) -> str | None:
    """The reason, if the notes exclude a trial. Including a sweep again leaves its trials' own exclusions in force."""
    in_force: list[Note] = []
    for note in notes:
        if note.exclude:
            in_force.append(note)
        elif note.exclude is not None:
            in_force = [one for one in in_force if note.is_of_sweep and not one.is_of_sweep]
    return in_force[-1].text if in_force else None
