"""A real TensorBoard on loopback, queried through its HTTP routes."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from support.waiting import wait_for

LOADERS = ("true", "false")  # --load_fast: Rust, Python
_LAST_RUN = "zzz_loaded"
# Without TensorFlow, which would only add its import time.
_MAIN = "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import run_main; run_main()"


def fetch(port, route, body=None, **query):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST" if body else "GET", f"/data/{route}?{urlencode(query)}", body and json.dumps(body))
        response = connection.getresponse()
        data = response.read()
    finally:
        connection.close()
    assert response.status == 200, (route, response.status, data[:500])
    return json.loads(data) if "json" in response.getheader("Content-Type") else data


class Board:
    def __init__(self, logdir, load_fast):
        self._logdir = logdir
        self._load_fast = load_fast

    def __enter__(self):
        self._output = tempfile.TemporaryFile("a+")
        flags = [f"--logdir={self._logdir}", "--host=127.0.0.1", "--port=0", f"--load_fast={self._load_fast}"]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *flags, "--reload_interval=1"], stderr=self._output
        )
        try:
            self.port = int(wait_for(self._announced)[1])
            if isinstance(self._logdir, Path):
                self._wait_for_a_whole_load()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _announced(self):
        self._output.seek(0)
        output = self._output.read()
        assert self._process.poll() is None, output
        return re.search(r"http://127.0.0.1:(\d+)/", output)

    def _wait_for_a_whole_load(self):
        """A run added after another one has appeared is found by a later pass, so the first is over."""
        from tune_loggers import TF2Logger

        for index in range(2):
            name = f"{_LAST_RUN}_{self._load_fast}_{index}"
            with TF2Logger({}, self._logdir / name, hparams=False) as logger:
                logger.on_result({"loaded": 1})
            wait_for(lambda name=name: self.get("plugin/scalars/tags").get(name))

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()
        self._output.close()

    def get(self, route, body=None, **query):
        return fetch(self.port, route, body, **query)

    def curve(self, run, tag):
        return [(step, value) for _, step, value in self.get("plugin/scalars/scalars", run=run, tag=tag)]

    def columns(self):
        experiment = self.get("plugin/hparams/experiment", {"experimentName": ""})
        return {info["name"]: info["type"] for info in experiment["hparamInfos"]}

    def table(self, sort_by=None):
        """The HParams rows by run name, in the server's order."""
        request = {
            "allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE", "STATUS_RUNNING"],
            "colParams": [{"hparam": sort_by, "order": "ORDER_ASC"}] if sort_by else [],
            "startIndex": 0,
            "sliceSize": 1000,
        }
        return {
            group["name"]: {
                "hparams": group.get("hparams", {}),
                "status": group["sessions"][0].get("status", "STATUS_UNKNOWN"),
                "metrics": {metric["name"]["tag"]: metric["value"] for metric in group.get("metricValues", [])},
            }
            for group in self.get("plugin/hparams/session_groups", request)["sessionGroups"]
        }
