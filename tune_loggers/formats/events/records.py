"""TFRecord framing: length, its checksum, payload, its checksum."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from google_crc32c import value as crc32c

HEADER_SIZE = 12
OVERHEAD = 16
MAX_RECORD_BYTES = 2**31 - 1  # protobuf's limit on one message

_pack_checksum = struct.Struct("<I").pack


class DamagedRecordError(ValueError):
    """A record's bytes do not match their checksum."""


def masked(crc: Any) -> Any:
    """A CRC, or an array of them, as the format stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def checksum(data: bytes) -> bytes:
    return _pack_checksum(masked(crc32c(data)))


@lru_cache(maxsize=1024)
def header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + checksum(packed)


def frame(payload: bytes) -> bytes:
    """One payload as a record."""
    return b"".join((header(len(payload)), payload, _pack_checksum(masked(crc32c(payload)))))


def unframe(record: bytes) -> bytes:
    """The payload of exactly one record."""
    payload = record[HEADER_SIZE:-4]
    if record[:HEADER_SIZE] != header(len(payload)) or record[-4:] != checksum(payload):
        raise DamagedRecordError("the checksum does not match")
    return payload


class RecordScanner:
    """Iterates over the sound records of a stream, and steps over damage.

    Afterwards ``damaged`` counts the places where bytes were skipped, and ``torn`` tells whether the
    last record was incomplete. While iterating, ``start`` and ``end`` locate the current record.
    """

    _CHUNK = 2**20

    def __init__(self, stream: IO[bytes], size: int, start: int = 0, *, trust_lengths: bool = False) -> None:
        """``trust_lengths`` suits files that are never appended to after a tear: no payload is searched."""
        self._trust_lengths = trust_lengths
        self._stream = stream
        self._size = size
        self.start = self.end = start
        self.damaged = 0
        self.torn = False

    def __iter__(self) -> Iterator[bytes]:
        position = self.end
        self._stream.seek(position)
        read = self._stream.read
        while position < self._size:
            head = read(HEADER_SIZE)
            length = int.from_bytes(head[:8], "little")
            end = position + OVERHEAD + length
            # A length is used only once it has passed its checksum and fits in the file.
            if head == header(length) and end <= self._size:
                payload = read(length)
                if read(4) == checksum(payload):
                    self.start, self.end = position, end
                    position = end
                    yield payload
                    continue
            incomplete = len(head) < HEADER_SIZE or (head == header(length) and end > self._size)
            is_trusted = self._trust_lengths and head == header(length)
            position = end if is_trusted else self._next_header(position + 1)
            if position >= self._size and incomplete:
                self.torn = True
            else:
                self.damaged += 1
            self._stream.seek(min(position, self._size))

    def _next_header(self, position: int) -> int:
        """The next offset that holds a length with its checksum, or the end of the file."""
        # No record reaches 4 GiB, so a length's upper four bytes are zero; its checksum is not.
        candidates = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")
        while position < self._size:
            self._stream.seek(position)
            chunk = self._stream.read(self._CHUNK + HEADER_SIZE)
            at = 4
            while found := candidates.search(chunk, at):
                start, at = found.start() - 4, found.start() + 1
                if chunk[start + 8 : start + HEADER_SIZE] == checksum(chunk[start : start + 8]):
                    return position + start
            position += self._CHUNK
        return self._size
