"""A file system that counts what is asked of another one, and fails on cue."""

import time
from collections import Counter

from pyarrow import BufferReader, PythonFile, fs


class Upload:
    """An object that appears when it is closed, as on a bucket."""

    closed = False

    def __init__(self, store):
        self._store, self._chunks = store, []

    def write(self, data):
        self._chunks.append(bytes(data))

    def close(self):
        if not self.closed:
            self.closed = True
            self._store(b"".join(self._chunks))


class Bucket(fs.FSSpecHandler):
    """Objects in memory or, with ``behind``, in a real bucket. ``before(request, path)`` may raise or wait."""

    def __init__(self, behind=None, protocol="s3"):
        super().__init__(type("Store", (), {"protocol": protocol})())
        self.behind, self.objects = behind, {}
        self.requests, self.uploaded = Counter(), 0
        self.before = lambda request, path: None

    def _request(self, request, path):
        self.requests[request] += 1
        self.before(request, path)

    def open_output_stream(self, path, metadata):
        def store(data):
            self._request("put", path)
            self.uploaded += len(data)
            self.objects[path] = data
            if self.behind:
                with self.behind.open_output_stream(path) as stream:
                    stream.write(data)

        return PythonFile(Upload(store), "w")

    def open_input_stream(self, path):
        self._request("get", path)
        if path not in self.objects:
            raise FileNotFoundError(path)
        return BufferReader(self.objects[path])

    open_input_file = open_input_stream

    def delete_file(self, path):
        self._request("delete", path)
        self.objects.pop(path, None)
        if self.behind:
            self.behind.delete_file(path)

    def _info(self, path):
        if path in self.objects:
            return fs.FileInfo(path, fs.FileType.File, size=len(self.objects[path]), mtime=time.time())
        is_directory = any(name.startswith(f"{path}/") for name in list(self.objects))
        return fs.FileInfo(path, fs.FileType.Directory if is_directory else fs.FileType.NotFound)

    def get_file_info(self, paths):
        return list(map(self._info, paths))

    def get_file_info_selector(self, selector):
        self._request("list", selector.base_dir)
        below = [path for path in list(self.objects) if path.startswith(f"{selector.base_dir}/")]
        if not below and not selector.allow_not_found:
            raise FileNotFoundError(selector.base_dir)
        if not selector.recursive:
            depth = selector.base_dir.count("/") + 2
            below = dict.fromkeys("/".join(path.split("/")[:depth]) for path in below)
        return list(map(self._info, below))

    def normalize_path(self, path):
        return path

    def get_type_name(self):
        return f"bucket-{id(self)}"

    @property
    def filesystem(self):
        return fs.PyFileSystem(self)

    def copy_to(self, directory):
        for path, data in list(self.objects.items()):
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(data)
        return directory
