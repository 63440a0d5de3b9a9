"""The table is the same from whichever file, in whatever blocks, and for whichever columns it is read."""

import io
import math
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import files
from support.limits import set_limit
from support.logs import ALL, iterations, log, without_record
from support.reads import Reads
from support.tables import exactly, names, select
from tensorboard.compat.proto import event_pb2

from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger, read_results
from tune_loggers.reading.reader import Reader

TEXTS = ["a", "007", "1", "True", "nan", "null", "NaN", "=1", "'=1", "2020-01-02", 'é,"\n', "[1]", "0x10", " ", "0,5"]
KINDS = [
    st.floats(),
    st.integers(-9, 9),
    st.integers(-(2**70), 2**70),
    st.booleans(),
    st.sampled_from(TEXTS),
    st.lists(st.floats(), max_size=2),
    st.lists(st.integers(0, 3), max_size=2),
    st.none(),
]


@st.composite
def openings(draw):
    """The config and results of each time that a run is opened. Most keys keep their kind of value."""
    kinds = st.sampled_from([*KINDS, st.one_of(KINDS)])
    values = {key: draw(kinds) for key in ("a", "run_id", "step", "x,y", "timesteps_total")}
    values["in"] = st.fixed_dictionaries({}, optional={"b": draw(kinds), "c": draw(kinds)})
    drawn = []
    for _ in range(draw(st.integers(1, 2))):
        config, first = {"lr": draw(st.sampled_from([1, 0.5])), "act": "relu"}, draw(st.integers(1, 4))
        own = {"config": config} if draw(st.booleans()) else {}
        rows = draw(st.lists(st.fixed_dictionaries({}, optional=values), min_size=1, max_size=4))
        rows = [row for row in rows for _ in range(draw(st.sampled_from([1, 9])))]
        drawn.append((config, [{"training_iteration": n, **row, **own} for n, row in enumerate(rows, first)]))
    return drawn


@pytest.fixture
def takes_csv(monkeypatch):
    """Tells whether a run is read from its CSV in place of its JSON, which small files may now be too."""
    set_limit(monkeypatch, "_SMALL_BYTES", 0)
    set_limit(monkeypatch, "_MIN_TEMPLATE_BYTES", 0)
    reads = Reads("", monkeypatch)

    def check(logdir):
        reads.clear()
        read_results(logdir)
        return reads.bytes[Path(logdir, "result.json")] < Path(logdir, "result.json").stat().st_size

    return check


@pytest.mark.slow
@pytest.mark.any_version
def test_csv_and_json_give_the_same_table(takes_csv):
    @settings(max_examples=80)
    @given(openings(), st.sampled_from(["a", "in/b", "step (2)", "run_id"]), st.booleans())
    def check(drawn, metric, escape_formulas):
        with tempfile.TemporaryDirectory() as root:
            for config, results in drawn:
                log(root, results, config, loggers=[CSVLogger, JsonLogger], escape_formulas=escape_formulas)
            from_csv, one_from_csv = exactly(root), exactly(root, include=metric)
            assert takes_csv(root) or sum(len(results) for _, results in drawn) < 9  # A small CSV may be the larger.
            Path(root, "progress.csv").unlink()
            assert from_csv == exactly(root)
            assert one_from_csv == exactly(root, include=metric)
            assert one_from_csv == select(from_csv, names(one_from_csv))
            assert (metric in names(one_from_csv)) == (metric in names(from_csv))

    check()


RESULTS = [{**result, "loss": 1 / result["loss"], "acc": 0.25} for result in iterations(*range(1, 8))]


@pytest.mark.parametrize(
    ("options", "extra"),
    [({"exclude": "acc"}, {}), ({}, {"csv_fieldnames": ["loss"]}), ({}, {"note": ""}), ({}, {"config": "text"})],
)
def test_a_csv_that_left_something_out_is_not_chosen(options, extra, tmp_path, takes_csv):
    frame = read_results(log(tmp_path, [{**result, **extra} for result in RESULTS], **options))
    assert list(frame["acc"]) == [0.25] * 7
    assert not takes_csv(tmp_path)


def rounded(text):
    return pd.read_csv(io.StringIO(text)).round(6).to_csv(index=False)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("0.5", "0.7"),
        rounded,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.5", "\0\0\0"),
        lambda text: text.replace("0.5", "oops"),
        lambda text: text.replace("2,2,0.5,0.25\n", ""),
        lambda text: text.replace(",acc", "").replace(",0.25\n", "\n"),
        lambda text: text[:-2],
    ],
)
def test_a_changed_csv_is_not_chosen(edit, tmp_path, takes_csv, warned):
    expected = read_results(log(tmp_path, RESULTS))
    assert takes_csv(tmp_path)
    path = tmp_path / "progress.csv"
    path.write_bytes(edit(path.read_text()).encode())
    pd.testing.assert_frame_equal(read_results(tmp_path), expected, check_exact=True)
    assert not takes_csv(tmp_path)
    assert not warned()


def test_results_that_only_the_json_has_are_read(tmp_path, takes_csv):
    log(tmp_path / "other_loggers", RESULTS[:3])
    log(tmp_path / "other_loggers", RESULTS[3:], loggers=[JsonLogger])
    path = log(tmp_path / "other_program", RESULTS[:6]) / "result.json"
    path.write_text(path.read_text() + '{"training_iteration": 7}\n')
    assert list(read_results(tmp_path)["step"]) == [*range(1, 8)] * 2


def test_loggers_that_were_constructed_apart_may_have_had_different_results(tmp_path, takes_csv):
    with CSVLogger({}, tmp_path) as csv_logger, JsonLogger({}, tmp_path) as json_logger:
        for result in RESULTS:
            csv_logger.on_result({**result, "acc": 0.25 if result is RESULTS[-1] else 0})
            json_logger.on_result(result)
    assert list(read_results(tmp_path)["acc"]) == [0.25] * 7


def test_a_damaged_record_cannot_vouch_for_the_csv(tmp_path, takes_csv):
    path = log(tmp_path, [{**RESULTS[0], "note": ""}, *RESULTS[1:]]) / "run.jsonl"
    path.write_text(path.read_text().replace('"partial"', "\0"))
    assert read_results(tmp_path)["note"][0] == ""


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("loggers", [ALL, *([logger] for logger in ALL)])
def test_blocks_and_columns_do_not_change_the_table(loggers, has_record, tmp_path, monkeypatch, takes_csv):
    for numbers in (range(1, 40), range(30, 60)):
        extra = [{"note": 'é,"\n', f"k{n // 20}": [0.5, n], "odd": math.nan if n % 2 else n} for n in numbers]
        log(tmp_path, map(dict.__or__, iterations(*numbers), extra), {"lr": 1}, loggers=loggers, prefix="p")
    whole = exactly(tmp_path if has_record else without_record(tmp_path))
    set_limit(monkeypatch, "BLOCK_BYTES", 97)
    assert exactly(tmp_path) == whole
    one = exactly(tmp_path, include="*odd")
    assert len(one[0][-1]) == 59
    configs = [name for name in names(whole) if name.startswith("config/")]
    assert one == select(whole, ["trial", "step", names(one)[2], *configs])


SCALARS = st.lists(st.tuples(st.sampled_from(["a", "b", "cc"]), st.sampled_from([0, 1, 200, -1])), max_size=40)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SCALARS, st.booleans())
def test_events_read_as_arrays_match_protobuf(scalars, all_rows):
    """Events that differ only in their numbers are read as arrays. Those of lengths of their own are not."""

    def record(index, tag, step, padding):
        tensor = {"dtype": "DT_FLOAT", "float_val": [index]}
        values = [{"tag": tag, "simple_value": index / 2}, {"tag": "h" + padding, "histo": {"min": index + 1}}]
        values.append({"tag": "t", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}})
        event = event_pb2.Event(wall_time=index + 1, step=step, summary={"value": values})
        return files.framed(event.SerializeToString())

    def table(padding):
        data = b"".join(record(index, *scalar, padding * index) for index, scalar in enumerate([("a", 1), *scalars]))
        Path(root, "events.out.tfevents.1").write_bytes(data)
        return exactly(root, all_rows=all_rows, wall_time=True)

    with tempfile.TemporaryDirectory() as root:
        assert table("") == table("h" * 20)


def test_our_events_are_read_as_arrays(tmp_path, monkeypatch):
    def parsed_by_protobuf(logdir, results):
        log(logdir, iterations(*range(1, results + 1)), loggers=[TF2Logger])
        with monkeypatch.context() as patch:
            patch.setattr(event_pb2, "Event", spy := mock.Mock(wraps=event_pb2.Event))
            assert list(read_results(logdir)["loss"]) == [*range(1, results + 1)]
        return spy.FromString.call_count

    assert 0 < parsed_by_protobuf(tmp_path / "long", 599) == parsed_by_protobuf(tmp_path / "short", 299) < 30


PEAK = """
    import sys, tracemalloc, pyarrow, pandas, tune_loggers
    read_results = tune_loggers.read_results  # so that imports are not counted
    tracemalloc.start()
    frame = read_results(sys.argv[1], include="loss")
    print(frame["loss"].count(), tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.slow
@pytest.mark.any_version
def test_a_new_key_in_each_row_costs_no_memory(tmp_path):
    lines = (f'{{"training_iteration": {n}, "loss": 0.5, "key_{n}": 1.5}}\n' for n in range(1, 8001))
    (tmp_path / "result.json").write_text("".join(lines))
    rows, peak = map(int, files.run_python(PEAK, tmp_path).stdout.split())
    assert rows == 8000
    assert peak < 50e6


def test_a_dataframe_that_grows_with_the_square_is_refused(tmp_path, monkeypatch):
    set_limit(monkeypatch, "_MAX_SPARSE_CELLS", 10**6)
    (tmp_path / "result.json").write_text("".join(f'{{"key_{n}": 1.5}}\n' for n in range(3100)))
    with pytest.raises(ValueError, match=r"3,102 columns that are nearly empty.*--include"):
        read_results(tmp_path)


@pytest.mark.parametrize("loggers", [[JsonLogger], [TF2Logger], [JsonLogger, CSVLogger]])
def test_the_empty_cells_of_a_trial_take_no_memory(loggers, tmp_path):
    log(tmp_path, ({"loss": 0.5, f"key_{n % 600}": n} for n in range(1200)), loggers=loggers)
    before = pyarrow.total_allocated_bytes()
    (trial,) = Reader(tmp_path).trials()
    assert pyarrow.total_allocated_bytes() - before < 600 * 1200  # a byte for each cell
    assert trial.table["key_7"].to_pylist() == [n if n % 600 == 7 else None for n in range(1200)]


@pytest.mark.slow
@pytest.mark.any_version
def test_a_large_config_in_each_row_costs_no_memory(tmp_path):
    config = {"prompt": "x" * 100_000, "lr": 0.5}
    log(tmp_path, iterations(*range(1, 1201), config=config), config, loggers=[JsonLogger])
    log(tmp_path, iterations(1100, config=config), config, loggers=[JsonLogger])
    rows, peak = map(int, files.run_python(PEAK, without_record(tmp_path)).stdout.split())
    shutil.rmtree(tmp_path)
    assert rows == 1100
    assert peak < 60e6


@pytest.mark.slow
@pytest.mark.parametrize("source", ["result.json", "progress.csv", "events"])
@pytest.mark.any_version
def test_a_long_file_is_not_held_in_memory(source, tmp_path):
    logger = {"result.json": JsonLogger, "progress.csv": CSVLogger, "events": TF2Logger}[source]
    log(tmp_path, [{"loss": 0.5}, *({"loss": 0.5, "text": f"{n}" + "y" * 10**6} for n in range(120))], loggers=[logger])
    rows, peak = map(int, files.run_python(PEAK, tmp_path).stdout.split())
    shutil.rmtree(tmp_path)
    assert rows == 121
    assert peak < 100e6


def test_the_table_can_be_written_to(tmp_path):
    frame = read_results(log(tmp_path, RESULTS))
    frame.loc[0, ["loss", "step"]] = 9
    np.testing.assert_array_equal(frame.loc[0, ["loss", "step"]].tolist(), [9, 9])


def test_writers_that_are_open_at_once_give_each_result_once(tmp_path):
    first = UnifiedLogger({}, tmp_path, loggers=ALL)
    for n in range(5):
        first.on_result({"n": n})
    with UnifiedLogger({}, tmp_path, loggers=ALL) as second:
        second.on_result({"n": 5})
        log(tmp_path, [])
    first.close()
    assert list(read_results(tmp_path)["n"]) == [*range(6)]
