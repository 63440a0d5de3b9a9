"""Read logs back with other people's readers."""

import csv
import io
import json
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from tensorboard.compat.proto import event_pb2
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util import tensor_util

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"

csv.field_size_limit(2**30)


def ppo_results():
    return [json.loads(line) for line in (DATA / "ppo_cartpole_results.jsonl").read_text().splitlines()]


def csv_rows(logdir, name="progress.csv"):
    with open(Path(logdir, name), newline="", encoding="utf-8-sig") as stream:
        header, *rows = csv.reader(stream, strict=True)
    assert all(len(row) == len(header) for row in rows), "the table is not rectangular"
    return [dict(zip(header, row, strict=True)) for row in rows]


def json_rows(logdir):
    return [json.loads(line) for line in Path(logdir, "result.json").read_bytes().splitlines()]


def record(logdir, kind):
    """The run record's entries of one kind."""
    entries = map(json.loads, Path(logdir, "run.jsonl").read_bytes().splitlines())
    return [entry for entry in entries if entry.get("entry") == kind]


def params(logdir):
    return json.loads(Path(logdir, "params.json").read_text())


def framed(payload):
    """A record of an event file, by TensorBoard's own writer."""
    RecordWriter(stream := io.BytesIO()).write(payload)
    return stream.getvalue()


def record_header(length):
    packed = length.to_bytes(8, "little")
    return packed + pywrap_tensorflow.masked_crc32c(packed).to_bytes(4, "little")


def event_files(logdir):
    return sorted(Path(logdir).glob("*tfevents*"))


def events(logdir):
    """Every event, through TensorBoard's own reader, which raises on a wrong checksum."""
    for path in event_files(logdir):
        reader = pywrap_tensorflow.PyRecordReader_New(str(path))
        while True:
            try:
                reader.GetNext()
            except errors.OutOfRangeError:
                break
            yield event_pb2.Event.FromString(reader.record())


def values(logdir, plugin):
    """``{tag: [(step, value), ...]}`` of one plugin, without purging."""
    found = defaultdict(list)
    for event in events(logdir):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                if plugin == "scalars":
                    found[value.tag].append((event.step, value.simple_value))
            elif value.metadata.plugin_data.plugin_name == plugin:
                array = tensor_util.make_ndarray(value.tensor)
                found[value.tag].append((event.step, array.item() if array.ndim == 0 else array))
    return dict(found)


def scalars(logdir):
    return values(logdir, "scalars")


def hparams_records(logdir, field):
    found = []
    for event in events(logdir):
        for value in event.summary.value:
            if value.tag == f"_hparams_/{field}":
                data = plugin_data_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)
                found.append(getattr(data, field))
    return found


def hparams(logdir):
    cells = hparams_records(logdir, "session_start_info")[0].hparams
    return {name: getattr(cell, cell.WhichOneof("kind")) for name, cell in cells.items()}


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(command, timeout=280, **keywords):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, check=False, **keywords
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def run_python(code, *arguments, **keywords):
    return run(python_command(code, *arguments), **keywords)


def release(directory):
    """The first release's source, from the repository's history, as a directory to put on the path."""
    directory.mkdir()
    run(["git", "-C", ROOT, "archive", "-o", directory / "source.tar", "24d1932", "tune_loggers"])
    run(["tar", "-xf", "source.tar"], cwd=directory)
    return directory
