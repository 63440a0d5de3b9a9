"""moto's S3 server on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import uuid

from pyarrow import fs

from support.waiting import wait_for


class S3Server:
    def __enter__(self):
        self._output = tempfile.TemporaryFile("a+")
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
        self._process = subprocess.Popen(command, stdout=self._output, stderr=self._output)
        self.endpoint = wait_for(self._announced)[1]
        self.filesystem = fs.S3FileSystem(
            endpoint_override=self.endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True
        )
        return self

    def _announced(self):
        self._output.seek(0)
        return re.search(r"Running on http://(127.0.0.1:\d+)", self._output.read())

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()
        self._output.close()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.filesystem.create_dir(name)
        return name

    def uri(self, path):
        return f"s3://{path}?scheme=http&endpoint_override={self.endpoint}&region=us-east-1"

    def download(self, path, directory):
        for info in self.filesystem.get_file_info(fs.FileSelector(path, recursive=True)):
            if info.is_file:
                target = directory / os.path.relpath(info.path, path)
                target.parent.mkdir(parents=True, exist_ok=True)
                with self.filesystem.open_input_stream(info.path) as stream:
                    target.write_bytes(stream.read())
        return directory
