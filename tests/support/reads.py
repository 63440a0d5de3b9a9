"""Which local files are read, and how much of them."""

import builtins
from collections import Counter
from pathlib import Path


class Reads:
    """Counts, by path, what is opened to read below ``root``."""

    def __init__(self, root, monkeypatch):
        self.opens, self.bytes = Counter(), Counter()
        real_open = open

        def counting_open(path, mode="r", *args, **kwargs):
            stream = real_open(path, mode, *args, **kwargs)
            if mode != "rb" or not str(path).startswith(str(root)):
                return stream
            self.opens[Path(path)] += 1
            return _Counting(stream, Path(path), self.bytes)

        monkeypatch.setattr(builtins, "open", counting_open)

    def clear(self):
        self.opens.clear()
        self.bytes.clear()


class _Counting:
    def __init__(self, stream, path, counts):
        self._stream, self._path, self._counts = stream, path, counts

    def read(self, size=-1):
        data = self._stream.read(size)
        self._counts[self._path] += len(data)
        return data

    def __getattr__(self, name):
        return getattr(self._stream, name)

    def __iter__(self):
        return iter(self.read().splitlines(keepends=True))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stream.close()
