"""moto's S3 server on loopback, which notes each request, and refuses some on cue."""

import json
import os
import re
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from support.waiting import wait_for


class Request(NamedTuple):
    method: str
    #: Empty for a request about the bucket, such as a listing.
    key: str
    #: The size of the answer.
    received: int


def serve(directory):
    from moto.server import create_backend_app
    from werkzeug import Response, run_simple

    moto = create_backend_app("s3")

    def application(environment, start_response):
        method, key = environment["REQUEST_METHOD"], environment["PATH_INFO"][1:].partition("/")[2]
        if code := json.loads((directory / "refusals").read_text()).get(method):
            environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
            response = Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", 403)
        else:
            response = Response.from_app(moto, environment, buffered=True)
        with open(directory / "requests", "a") as log:
            print(json.dumps([method, key, len(response.data)]), file=log)
        return response(environment, start_response)

    run_simple("127.0.0.1", 0, application, threaded=True)


class S3Server:
    def __enter__(self):
        self._temporary = tempfile.TemporaryDirectory()
        self._directory = Path(self._temporary.name)
        self._output = open(self._directory / "output", "a+")
        self._refuse({})
        command = [sys.executable, "-m", "support.s3", self._directory]
        self._process = subprocess.Popen(command, stdout=self._output, stderr=self._output)
        self.endpoint = wait_for(self._announced)[1]
        self.filesystem = fs.S3FileSystem(
            endpoint_override=self.endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True
        )
        return self

    def _announced(self):
        return re.search(r"Running on http://(127.0.0.1:\d+)", (self._directory / "output").read_text())

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()
        self._output.close()
        self._temporary.cleanup()

    @contextmanager
    def recording(self):
        """Yields a list, which has the block's requests once the block has ended."""
        requests = []
        with open(self._directory / "requests", "a+") as log:
            yield requests
            requests += [Request(*json.loads(line)) for line in log]

    @contextmanager
    def refusing(self, code, *methods):
        """Within the block, requests with these methods get S3's error of this code."""
        self._refuse(dict.fromkeys(methods, code))
        try:
            yield
        finally:
            self._refuse({})

    def _refuse(self, codes):
        (self._directory / "next").write_text(json.dumps(codes))
        os.replace(self._directory / "next", self._directory / "refusals")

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


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
