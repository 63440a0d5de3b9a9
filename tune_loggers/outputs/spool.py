"""Keep a sweep's tables on disk, so that an export holds only a few in memory."""

from __future__ import annotations

from typing import IO

import pyarrow as pa

from tune_loggers.core.columns import Union
from tune_loggers.reading.statuses import Config, config_at


class Spool:
    """Tables parked in a file: the first row cannot be written until the last trial's columns are known."""

    def __init__(self, file: IO[bytes], notes_config: bool) -> None:
        self.union = Union()
        self.file = file
        self.notes_config = notes_config
        #: If it `notes_config`: each table's first, and the keys that change within a table.
        self.configs: list[Config] = []
        self.changing: set[str] = set()
        self._places: list[tuple[int, int]] = []

    def add(self, table: pa.Table) -> None:
        self.union.add(table)
        if self.notes_config and table.num_rows:
            self.configs.append(config_at(table, 0))
            self.changing.update(name for name in self.configs[-1] if len(table[name].unique()) > 1)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        start = self.file.seek(0, 2)
        self._places.append((start, self.file.write(sink.getvalue())))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> pa.Table:
        start, size = self._places[index]
        self.file.seek(start)
        return pa.ipc.open_stream(self.file.read(size)).read_all()
