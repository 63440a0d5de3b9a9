"""Feed a file to a parser in blocks, and later only what has been appended to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from google_crc32c import extend

from tune_loggers.core.decoding import BLOCK_BYTES, Warn
from tune_loggers.reading.stored_path import MAX_LISTINGS, Stamp, StoredPath

_Parsed_co = TypeVar("_Parsed_co", covariant=True)

_COMPARED_BYTES = 256


class Parser(Protocol[_Parsed_co]):
    def add(self, data: bytes) -> int:
        """Take the whole records that ``data`` starts with, and return their size. The rest is offered again."""

    def result(self, rest: bytes, warn: Warn) -> _Parsed_co:
        """What the file holds if it ends with ``rest``. More may be added afterwards."""


class WholeFile:
    """The parser that only collects the bytes."""

    def add(self, data: bytes) -> int:
        return 0

    def result(self, rest: bytes, warn: Warn) -> bytes:
        return rest


class Follower(Generic[_Parsed_co]):
    """Remembers how far a file has been read. It starts again if the file was replaced, cut or edited."""

    def __init__(self, name: str, new_parser: Callable[[], Parser[_Parsed_co]]) -> None:
        self._name = name
        self._new_parser = new_parser
        self._lock = threading.Lock()  # Sub-runs are read in parallel, and each asks for its parent's config.
        self._start_again()

    def _start_again(self) -> None:
        self._parser = self._new_parser()
        self._stamps: list[Stamp] = []
        self._size = 0
        #: The CRC-32C of all that has been read.
        self.checksum = 0
        #: The first and the last bytes that were read, and those that the parser has not taken.
        self._head = self._tail = self._rest = b""

    def read(self, folder: StoredPath, warn: Warn) -> _Parsed_co:
        with self._lock:
            for _ in range(MAX_LISTINGS):
                with suppress(FileNotFoundError):
                    return self._read(folder, warn)
                folder.list_again()  # Some pieces have been merged since they were listed.
            return self._read(folder, warn)

    def _read(self, folder: StoredPath, warn: Warn) -> _Parsed_co:
        stamps = folder.piece_stamps(self._name)
        if stamps != self._stamps:
            if self._size and not self._has_only_grown(folder, stamps):
                self._start_again()
            try:
                self._read_on(folder)
            except BaseException:
                self._start_again()  # The parser may have taken half of a block.
                raise
            self._stamps = stamps
        return self._parser.result(self._rest, warn)

    def _has_only_grown(self, folder: StoredPath, stamps: list[Stamp]) -> bool:
        if len(stamps) == len(self._stamps) == 1 and stamps[0].size <= self._stamps[0].size:
            return False
        known = ((0, self._head), (self._size - len(self._tail), self._tail))
        return all(b"".join(self._blocks(folder, start, start + len(data))) == data for start, data in known)

    def _read_on(self, folder: StoredPath) -> None:
        waiting: list[bytes] = []
        for block in self._blocks(folder, self._size):
            if self._size == len(self._head):  # A CSV file's header is compared whole, since it grows at its end.
                start = self._head + block
                header_size = (start.find(b"\n") + 1 or len(start)) if self._name.endswith(".csv") else 0
                self._head = start[: max(header_size, _COMPARED_BYTES)]
            self._size, self.checksum = self._size + len(block), extend(self.checksum, block)
            self._tail = (self._tail + block[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
            waiting.append(block)
            # Small pieces are gathered, and what the parser leaves is offered again only once it has doubled.
            if sum(map(len, waiting)) >= max(len(self._rest), BLOCK_BYTES):
                self._offer(waiting)
        if waiting:
            self._offer(waiting)

    def _offer(self, waiting: list[bytes]) -> None:
        data = b"".join([self._rest, *waiting] if self._rest else waiting)
        waiting.clear()
        self._rest = data[self._parser.add(data) :]

    def _blocks(self, folder: StoredPath, position: int, end: int = 2**63) -> Iterator[bytes]:
        return folder.blocks(self._name, position, end, BLOCK_BYTES, lambda: self._head)
