"""The table is the same from whichever file, in whatever blocks, and for whichever columns it is read."""

import io
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import files
from support.logs import ALL, iterations, log, without_record
from tensorboard.compat.proto import event_pb2

from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger, read_results
from tune_loggers.core.columns import is_config
from tune_loggers.formats.events import forms, records
from tune_loggers.reading import shortcut, sources
from tune_loggers.reading.results import Reader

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


def exactly(table):
    """Tells NaN from a gap, and 1 from True."""
    return [(field.name, field.type, repr(table[field.name].to_pylist())) for field in table.schema]


def table_of(path, **options):
    (trial,) = Reader(path, **options).trials()
    return trial.table


@pytest.fixture
def csv_reads(monkeypatch):
    """Whether each read took the CSV in place of the JSON, which small files may now do too."""
    taken = []

    def spy(*arguments):
        rows = shortcut.complete_csv(*arguments)
        taken.append(rows is not None)
        return rows

    monkeypatch.setattr("tune_loggers.reading.runs._SMALL_BYTES", 0)
    monkeypatch.setattr(sources, "complete_csv", spy)
    return taken


@pytest.mark.slow
def test_csv_and_json_give_the_same_table(csv_reads):
    @settings(max_examples=120, deadline=None, derandomize=True)
    @given(openings(), st.sampled_from(["a", "in/b", "step (2)", "run_id"]), st.booleans())
    def check(drawn, metric, escape_formulas):
        with tempfile.TemporaryDirectory() as root:
            for config, results in drawn:
                log(root, results, config, loggers=[CSVLogger, JsonLogger], escape_formulas=escape_formulas)
            from_csv, one_from_csv = table_of(root), table_of(root, columns=metric.__eq__)
            assert csv_reads[-1]
            Path(root, "progress.csv").unlink()
            assert exactly(from_csv) == exactly(table_of(root))
            assert exactly(one_from_csv) == exactly(table_of(root, columns=metric.__eq__))
            assert exactly(one_from_csv) == exactly(from_csv.select(one_from_csv.column_names))
            assert (metric in one_from_csv.column_names) == (metric in from_csv.column_names)

    check()


RESULTS = [{**result, "loss": 1 / result["loss"], "acc": 0.25} for result in iterations(*range(1, 8))]


@pytest.mark.parametrize(
    ("options", "extra"),
    [({"exclude": "acc"}, {}), ({}, {"csv_fieldnames": ["loss"]}), ({}, {"note": ""}), ({}, {"config": "text"})],
)
def test_a_csv_that_left_something_out_is_not_chosen(options, extra, tmp_path, csv_reads):
    frame = read_results(log(tmp_path, [{**result, **extra} for result in RESULTS], **options))
    assert list(frame["acc"]) == [0.25] * 7
    assert csv_reads == [False]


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
def test_a_changed_csv_is_not_chosen(edit, tmp_path, csv_reads, warned):
    expected = read_results(log(tmp_path, RESULTS))
    path = tmp_path / "progress.csv"
    path.write_bytes(edit(path.read_text()).encode())
    pd.testing.assert_frame_equal(read_results(tmp_path), expected, check_exact=True)
    assert csv_reads == [True, False]
    assert not warned()


def test_results_that_only_the_json_has_are_read(tmp_path, csv_reads):
    log(tmp_path / "other_loggers", RESULTS[:3])
    log(tmp_path / "other_loggers", RESULTS[3:], loggers=[JsonLogger])
    path = log(tmp_path / "other_program", RESULTS[:6]) / "result.json"
    path.write_text(path.read_text() + '{"training_iteration": 7}\n')
    assert list(read_results(tmp_path)["step"]) == [*range(1, 8)] * 2


def test_a_damaged_record_cannot_vouch_for_the_csv(tmp_path, csv_reads):
    path = log(tmp_path, [{**RESULTS[0], "note": ""}, *RESULTS[1:]]) / "run.jsonl"
    path.write_text(path.read_text().replace('"partial"', "\0"))
    assert read_results(tmp_path)["note"][0] == ""


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("loggers", [ALL, *([logger] for logger in ALL)])
def test_blocks_and_columns_do_not_change_the_table(loggers, has_record, tmp_path, monkeypatch, csv_reads):
    for numbers in (range(1, 40), range(30, 60)):
        extra = [{"note": 'é,"\n', f"k{n // 20}": [0.5, n], "odd": math.nan if n % 2 else n} for n in numbers]
        log(tmp_path, map(dict.__or__, iterations(*numbers), extra), {"lr": 1}, loggers=loggers, prefix="p")
    whole = table_of(tmp_path if has_record else without_record(tmp_path))
    for module in ("reading.follower", "formats.csv.intact"):
        monkeypatch.setattr(f"tune_loggers.{module}.BLOCK_BYTES", 97)
    assert exactly(table_of(tmp_path)) == exactly(whole)
    one = table_of(tmp_path, columns=lambda name: name.endswith("odd"))
    assert one.num_rows == 59
    assert exactly(one) == exactly(
        whole.select(["trial", "step", one.column_names[2], *filter(is_config, whole.column_names)])
    )


SCALARS = st.lists(st.tuples(st.sampled_from(["a", "b", "cc"]), st.sampled_from([0, 1, 200, -1])), max_size=40)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SCALARS, st.booleans())
def test_events_read_as_arrays_match_protobuf(scalars, all_rows):
    def record(index, tag, step):
        tensor = {"dtype": "DT_FLOAT", "float_val": [index]}
        values = [{"tag": tag, "simple_value": index / 2}, {"tag": "h", "histo": {"min": index + 1}}]
        values.append({"tag": "t", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}})
        event = event_pb2.Event(wall_time=index + 1, step=step, summary={"value": values})
        return records.frame(event.SerializeToString())

    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        data = b"".join(record(index, *scalar) for index, scalar in enumerate([("a", 1), *scalars]))
        Path(root, "events.out.tfevents.1").write_bytes(data)
        as_arrays = table_of(root, all_rows=all_rows, wall_time=True)
        patch.setattr(forms, "batches", lambda payloads: ())
        assert exactly(as_arrays) == exactly(table_of(root, all_rows=all_rows, wall_time=True))


def test_our_events_are_read_as_arrays(tmp_path):
    (path,) = files.event_files(log(tmp_path, iterations(*range(1, 300)), loggers=[TF2Logger]))
    payloads = list(records.RecordScanner(io.BytesIO(path.read_bytes()), path.stat().st_size))
    assert sum(len(batch.indices) for batch in forms.batches(payloads)) >= 295
    assert list(read_results(tmp_path)["loss"]) == [*range(1, 300)]


PEAK = """
    import sys, tracemalloc, pyarrow, pandas, tune_loggers.reading.results as results
    tracemalloc.start()
    frame = results.read_results(sys.argv[1], include="loss")
    print(frame["loss"].count(), tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.slow
def test_a_new_key_in_each_row_costs_no_memory(tmp_path):
    lines = (f'{{"training_iteration": {n}, "loss": 0.5, "key_{n}": 1.5}}\n' for n in range(1, 8001))
    (tmp_path / "result.json").write_text("".join(lines))
    rows, peak = map(int, files.run_python(PEAK, tmp_path).stdout.split())
    assert rows == 8000
    assert peak < 50e6


@pytest.mark.slow
@pytest.mark.parametrize("source", ["result.json", "progress.csv", "events"])
def test_a_long_file_is_not_held_in_memory(source, tmp_path):
    logger = {"result.json": JsonLogger, "progress.csv": CSVLogger, "events": TF2Logger}[source]
    log(tmp_path, [{"loss": 0.5}, *({"loss": 0.5, "text": f"{n}" + "x" * 10**6} for n in range(120))], loggers=[logger])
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
