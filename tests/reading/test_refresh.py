"""A watch shows what a new look would, and reads only the trials that have changed."""

import re
import shutil
import zlib

import pytest
from support import cli
from support.logs import ALL, iterations, log
from support.reads import Reads

from tune_loggers import CSVLogger, JsonLogger, SummaryWriter, UnifiedLogger

_AGE = re.compile(r"\b\d+[smhd]\b( ago)?")


def cells(screen):
    return [_AGE.sub("", line).split() for line in screen.strip().splitlines()]


def row(screen, trial):
    """A trial's status, results, step, latest, least and greatest value."""
    (found,) = [line for line in cells(screen) if line[0] == trial]
    return found[1], *(float(cell.replace(",", "")) for cell in found[2:7])


def assert_fresh(refresh, *arguments):
    screen = refresh()
    assert cells(screen) == cells(cli.call("status", *arguments).stdout)
    return screen


@pytest.mark.parametrize("logger", ALL)
def test_only_a_changed_trial_is_read(logger, tmp_path, monkeypatch):
    log(tmp_path / "done", iterations(1), loggers=[logger])
    results, reads = iterations(*range(1, 1026)), Reads(tmp_path, monkeypatch)
    live = UnifiedLogger({"lr": 1}, tmp_path / "live", loggers=[logger])
    for result in results[:1000]:
        live.on_result(result)
    with cli.watching(tmp_path, "--metric", "loss") as refresh:
        for count, result in enumerate(results[1000:], 1001):
            live.on_result(result)
            reads.clear()
            assert row(refresh(), "live") == ("running", count, count, count, 1, count)
            assert {path.parent.name for path in reads.opens} == {"live"}
            assert set(reads.opens.values()) == {1}
        live.on_result({"training_iteration": 1026, "new": 1.5, "done": True})
        live.close()
        assert row(assert_fresh(refresh, tmp_path, "--metric", "loss"), "live")[:2] == ("finished", 1026)
        reads.clear()
        refresh()
        assert not reads.opens


@pytest.mark.parametrize("logger", ALL)
def test_runs_that_come_restart_and_go(logger, tmp_path):
    log(tmp_path / "a", [], loggers=[logger])
    with cli.watching(*(arguments := [tmp_path, "--metric", "loss"])) as refresh:
        assert row(refresh(), "a")[1] == 0
        for name, numbers in [("a", (1, 2, 3)), ("b", (1,)), ("a", (2, 3, 4))]:
            log(tmp_path / name, iterations(*numbers), {"lr": 1}, loggers=[logger])
            screen = assert_fresh(refresh, *arguments)
        assert row(screen, "a")[1:] == (4, 4, 4, 1, 4)
        shutil.rmtree(tmp_path / "a")
        log(tmp_path / "a", iterations(*range(7, 30)), {"lr": 2}, loggers=[logger])
        shutil.rmtree(tmp_path / "b")
        assert (screen := assert_fresh(refresh, *arguments)).startswith("1 trial")
        assert row(screen, "a")[1:] == (23, 29, 29, 7, 29)


@pytest.mark.parametrize(("logger", "pattern"), list(zip(ALL, ["*.csv", "ev*", "result.json"], strict=True)))
def test_a_file_that_grows_by_a_few_bytes(logger, pattern, tmp_path):
    (source,) = log(tmp_path / "source", iterations(1, 2, 3, note='é,"\n'), loggers=[logger]).glob(pattern)
    path, data = tmp_path / source.name, source.read_bytes()
    path.touch()
    with cli.watching(path, "--metric", "loss") as refresh:
        for size in [*range(1, len(data), 7), len(data)]:
            path.write_bytes(data[:size])
            screen = assert_fresh(refresh, path, "--metric", "loss")
    assert row(screen, path.name)[1:] == (3, 3, 3, 1, 3)


def test_a_sub_run_that_brings_the_config(tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_scalar("x", 1, 1)
        writer.flush()
        log(tmp_path / "other", iterations(1), {"lr": 1})
        with cli.watching(tmp_path, "--where", "lr=2") as refresh:
            assert "run" not in [line[0] for line in cells(refresh())]
            writer.add_hparams({"lr": 2}, {"final": 1}, "h")
            writer.flush()
            assert row(assert_fresh(refresh, tmp_path, "--where", "lr=2"), "run")[1] == 1


def test_an_unreadable_run_may_recover(tmp_path, warned):
    (path := tmp_path / "run" / "progress.csv").parent.mkdir()
    path.write_text("step;b\n1;1,234\n")
    with cli.watching(path.parent, "--metric", "b") as refresh:
        assert cells(screen := refresh()) == cells(refresh())
        assert "cannot be read" in screen
        assert "thousands" in screen
        path.write_text("step;b\n1;1,234\n2;0,5\n")
        assert row(screen := refresh(), "run")[1:] == (2, 2, 0.5, 0.5, 1.234)
        assert ("cannot be read" in screen, len(warned())) == (False, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("logger", "name"), [(JsonLogger, "result.json"), (CSVLogger, "progress.csv")])
def test_pieces_in_a_bucket(logger, name, s3, tmp_path):
    data, bucket = (log(tmp_path, iterations(*range(1, 1004)), loggers=[logger]) / name).read_bytes(), s3.new_bucket()
    lines = data.splitlines(keepends=True)
    ends = [len(b"".join(lines[:count])) for count in range(len(lines) - 3, len(lines) + 1)]
    header_checksum = f"-{zlib.crc32(lines[0][:-1]):08x}" if logger is CSVLogger else ""

    def put(start, end, suffix=header_checksum):
        path = f"{bucket}/t/{name}" + (f".at{start:013d}{suffix}" if start else "")
        with s3.filesystem.open_output_stream(path) as stream:
            stream.write(data[start:end])
        return path

    def last_loss():
        screen = refresh()
        _, results, _, latest, least, greatest = row(screen, "t")
        assert (results, least, greatest) == (latest, 1, latest)
        assert re.search(r"\d+s ago", screen)
        return latest

    put(0, ends[0])
    with cli.watching(s3.uri(bucket), "--metric", "loss") as refresh:
        put(ends[0] - 5, ends[3], "-0123abcd")  # of a file that has been replaced
        pieces = [put(ends[0], ends[1])]
        assert last_loss() == 1001
        pieces.append(put(ends[1], ends[2]))
        assert last_loss() == 1002
        put(0, ends[3])
        for piece in pieces:
            s3.filesystem.delete_file(piece)
        assert last_loss() == 1003
