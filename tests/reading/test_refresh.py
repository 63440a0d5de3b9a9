"""A reader that is refreshed gives what a new one would, and reads only what is new."""

import shutil
from contextlib import contextmanager

import pytest
from support.logs import ALL, iterations, log

from tune_loggers import CSVLogger, JsonLogger, SummaryWriter, UnifiedLogger
from tune_loggers.reading.folder import Folder
from tune_loggers.reading.results import Reader
from tune_loggers.storage.pieces import edition_of, piece_name


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, open_file = [], Folder.open

    class Counting:
        def __init__(self, stream):
            self.seek, self._read = stream.seek, stream.read

        def read(self, size):
            data = self._read(size)
            sizes.append(len(data))
            return data

    @contextmanager
    def counting(folder, name):
        with open_file(folder, name) as stream:
            yield Counting(stream)

    monkeypatch.setattr(Folder, "open", counting)
    return sizes


def contents(trials):
    return [(trial.name, trial.superseded, trial.table.to_pydict()) for trial in trials]


def assert_fresh(reader, path):
    trials = reader.refresh()
    assert contents(trials) == contents(Reader(path).trials())
    return trials


@pytest.mark.parametrize("logger", ALL)
def test_only_what_was_appended_is_read(logger, tmp_path, bytes_read):
    log(tmp_path / "done", iterations(1), loggers=[logger])
    results = iterations(*range(1, 1026))
    with UnifiedLogger({"lr": 1}, tmp_path / "live", loggers=[logger]) as live:
        for result in results[:1000]:
            live.on_result(result)
        reader = Reader(tmp_path)
        done, _ = reader.refresh()
        for result in results[1000:]:
            live.on_result(result)
            bytes_read.clear()
            same, grown = reader.refresh()
            assert same is done
            assert grown.table["loss"].to_pylist() == [*range(1, result["training_iteration"] + 1)]
            assert 0 < sum(bytes_read) < 1500
        assert grown.run.record.status == "running"
        live.on_result({"training_iteration": 1026, "new": 1.5, "done": True})
    assert assert_fresh(reader, tmp_path)[1].run.record.status == reader.runs[1].record.status == "finished"
    bytes_read.clear()
    reader.refresh()
    assert not bytes_read


@pytest.mark.parametrize("logger", ALL)
def test_runs_that_come_restart_and_go(logger, tmp_path):
    log(tmp_path / "a", [], loggers=[logger])
    reader = Reader(tmp_path)
    assert reader.refresh() == []
    for name, numbers in [("a", (1, 2, 3)), ("b", (1,)), ("a", (2, 3, 4))]:
        log(tmp_path / name, iterations(*numbers), {"lr": 1}, loggers=[logger])
        assert_fresh(reader, tmp_path)
    shutil.rmtree(tmp_path / "a")
    log(tmp_path / "a", iterations(*range(7, 30)), {"lr": 2}, loggers=[logger])
    shutil.rmtree(tmp_path / "b")
    assert len(assert_fresh(reader, tmp_path)) == len(reader.runs) == 1


@pytest.mark.parametrize(("logger", "pattern"), list(zip(ALL, ["*.csv", "ev*", "result.json"], strict=True)))
def test_a_file_that_grows_by_a_few_bytes(logger, pattern, tmp_path):
    (source,) = log(tmp_path / "source", iterations(1, 2, 3, note='é,"\n'), loggers=[logger]).glob(pattern)
    path, data = tmp_path / source.name, source.read_bytes()
    path.touch()
    reader = Reader(path)
    for size in [*range(1, len(data), 7), len(data)]:
        path.write_bytes(data[:size])
        assert contents(reader.refresh()) == contents(Reader(path).refresh())
    assert reader.refresh()[0].table["loss"].to_pylist() == [1, 2, 3]


def test_a_sub_run_that_brings_the_config(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("x", 1, 1)
        writer.flush()
        reader = Reader(tmp_path)
        reader.refresh()
        writer.add_hparams({"lr": 2}, {"final": 1}, "h")
    assert assert_fresh(reader, tmp_path)[0].table["config/lr"].to_pylist() == [2]


def test_an_unreadable_run_may_recover(tmp_path, warned):
    (tmp_path / "progress.csv").write_text("step;b\n1;1,234\n")
    reader = Reader(tmp_path)
    assert reader.refresh() == reader.refresh() == []
    assert "thousands" in reader.unreadable[tmp_path.name]
    (tmp_path / "progress.csv").write_text("step;b\n1;1,234\n2;0,5\n")
    assert reader.refresh()[0].table["b"].to_pylist() == [1.234, 0.5]
    assert (reader.unreadable, len(warned())) == ({}, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("logger", "name"), [(JsonLogger, "result.json"), (CSVLogger, "progress.csv")])
def test_pieces_in_a_bucket(logger, name, s3, tmp_path, bytes_read):
    source = log(tmp_path, iterations(*range(1, 1004)), loggers=[logger]) / name
    data, bucket = source.read_bytes(), s3.new_bucket()
    ends = [
        len(data) - len(b"".join(data.splitlines(keepends=True)[len(data.splitlines()) - n :])) for n in (3, 2, 1, 0)
    ]
    with source.open("rb") as stream:
        edition = edition_of(name, stream)

    def put(start, end, edition=edition):
        with s3.filesystem.open_output_stream(path := f"{bucket}/t/{piece_name(name, start, edition)}") as stream:
            stream.write(data[start:end])
        return path

    def last_loss():
        bytes_read.clear()
        losses = reader.refresh()[0].table["loss"].to_pylist()
        assert losses == [*range(1, len(losses) + 1)]
        assert sum(bytes_read) < 1000
        return losses[-1]

    put(0, ends[0])
    reader = Reader(s3.uri(bucket))
    reader.refresh()
    put(ends[0] - 5, ends[3], "0123abcd")  # of a file that has been replaced
    pieces = [put(ends[0], ends[1])]
    assert last_loss() == 1001
    pieces.append(put(ends[1], ends[2]))
    assert last_loss() == 1002
    put(0, ends[3])
    for piece in pieces:
        s3.filesystem.delete_file(piece)
    assert last_loss() == 1003
    assert reader.runs[0].modified(name) > 1e9
