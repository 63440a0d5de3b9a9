"""Torn, corrupt and re-saved files."""

import csv
import io
import json
import random
import tempfile
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import files
from support.limits import set_limit
from support.logs import iterations, log, without_record
from tensorboard.compat.proto import event_pb2

from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger, read_results

RESULTS = [{"n": n, "note": 'é, "q"\nx', "ok": n > 11, "in": {"n": 0}, "loss": n / 8 - 1} for n in range(10, 15)]


def read_file(name, data):
    """The rows of a run that has only this file, and the reason if there are none."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, name).write_bytes(data)
        try:
            return read_results(root, all_rows=True).to_dict("records"), ""
        except ValueError as error:
            refusal = str(error)
    assert refusal.startswith("No results could be read")
    assert "Error" not in refusal, "the reader crashed"
    return [], refusal


def all_events(data):
    return read_file("events.out.tfevents.1", data)[0]


@pytest.mark.parametrize(("logger", "pattern"), [(JsonLogger, "result.json"), (CSVLogger, "*.csv"), (TF2Logger, "ev*")])
def test_a_file_still_being_written(logger, pattern, tmp_path, warned):
    running = logger({}, tmp_path)
    for result in RESULTS:
        before = sum(path.stat().st_size for path in tmp_path.glob(pattern))
        running.on_result(result)
    (path,) = tmp_path.glob(pattern)
    whole = path.read_bytes()
    sizes = range(before + 1, len(whole) - 1)
    for size in sizes:
        path.write_bytes(whole[:size])
        assert list(read_results(tmp_path)["loss"]) == [result["loss"] for result in RESULTS[:-1]], size
    assert len(warned()) >= len(sizes)
    assert all(str(path) in message for message in warned())


def test_a_row_appended_to_a_torn_one_is_recovered(tmp_path, warned):
    lines = [json.dumps(result) for result in RESULTS]
    torn = lines[1][: lines[1].index(', "loss')]  # It ends in a whole nested object.
    (tmp_path / "result.json").write_text(f"{lines[0]}\n{torn}{lines[2]}\n\0\0\n{lines[3]}{lines[4]}\n")
    assert list(read_results(tmp_path)["n"]) == [10, 12, 13, 14]
    assert "2 damaged record(s)" in warned()[0]


def test_bad_csv_rows_cost_only_themselves(tmp_path, warned):
    (tmp_path / "progress.csv").write_text('a,b\n1,x\n9,2,x\n3,x\n4,"torn\n5,x\n6,x\n')
    assert list(read_results(tmp_path)["a"]) == [1, 3, 5, 6]
    assert "2 line(s)" in warned()[0]


def test_one_bad_trial_does_not_fail_the_rest(tmp_path, warned):
    log(tmp_path / "good", RESULTS)
    (log(tmp_path / "no_config", RESULTS) / "params.json").write_text("{'lr': 1}")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "result.json").write_bytes(b"[" * 100_000 + b"\n" + b'{"a":' * 100_000 + b"\n")
    assert set(read_results(tmp_path)["trial"]) == {"good", "no_config"}
    first, second = sorted(warned()[:-1])
    assert (
        warned()[-1] == "Left out 1 of 3 runs as unreadable: bad (result.json: no line of it is a whole JSON object)."
    )
    assert "bad/result.json" in first
    assert "no_config/params.json" in second


def test_a_false_length_allocates_nothing(tmp_path):
    (path,) = files.event_files(log(tmp_path, RESULTS, loggers=[TF2Logger]))
    whole = path.read_bytes()
    path.write_bytes(files.record_header(2**31) + files.record_header(2**60) + whole)
    read_results(tmp_path)  # so that imports are not counted
    tracemalloc.start()
    try:
        assert len(read_results(tmp_path)) == len(RESULTS)
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 20),
        st.binary(max_size=8) | st.text('",;\t\r\n\0{}[]1', max_size=6).map(str.encode),
    ),
    min_size=1,
    max_size=4,
)


def damage(data, edits):
    for where, length, replacement in edits:
        at = int(where * len(data))
        data = data[:at] + replacement + data[at + length :]
    return data


def scalar_record(step, tag):
    summary = {"value": [{"tag": tag, "simple_value": step / 2}]}
    return files.framed(event_pb2.Event(wall_time=1, step=step, summary=summary).SerializeToString())


OF_MANY_LENGTHS = [scalar_record(n, "t" * (10 * n + 1)) for n in range(11)]


@settings(max_examples=300)
@given(EDITS)
@pytest.mark.any_version
def test_fuzzed_records_give_exactly_the_untouched_ones(edits):
    data = damage(b"".join(OF_MANY_LENGTHS), edits)
    assert [row["step"] for row in all_events(data)] == [n for n, known in enumerate(OF_MANY_LENGTHS) if known in data]


@given(EDITS)
def test_a_fuzzed_event_file_gives_exactly_the_untouched_scalars(edits):
    def record(step):
        return scalar_record(step, f"t{step % 2}")

    steps = [-3, 0, 1, 2, 127, 128, 2**20]
    data = damage(b"".join(map(record, steps)), edits)
    found = [(row["step"], row[f"t{row['step'] % 2}"]) for row in all_events(data)]
    assert found == [(step, step / 2) for step in steps if record(step) in data]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        set_limit(patch, "_MIN_TEMPLATE_BYTES", 0)
        yield log(tmp_path_factory.mktemp("sample"), RESULTS * 4, {"lr": 0.5, "name": "é"})


@settings(max_examples=400)
@given(edits=EDITS)
@pytest.mark.any_version
def test_fuzzed_text_files_never_crash(sample, edits):
    rows, _ = read_file("result.json", damage((sample / "result.json").read_bytes(), edits))
    assert len(rows) >= 20 - 2 * len(edits)
    rows, refusal = read_file("progress.csv", damage((sample / "progress.csv").read_bytes(), edits))
    assert rows or "header" in refusal or "thousands" in refusal


@given(st.lists(st.binary(max_size=30)))
def test_fuzzed_events_never_crash(payloads):
    assert len(all_events(b"".join(map(files.framed, payloads * 3)))) <= 3 * len(payloads)


def resave(rows, separator=",", decimal=".", end="\r\n", before="", gap=False, encoding="utf-8", cut=False, **style):
    text = io.StringIO(before, newline="")
    text.seek(0, io.SEEK_END)
    writer = csv.writer(text, delimiter=separator, lineterminator="\r\n", **style)
    for row in rows:
        writer.writerow([cell.replace(".", decimal).replace("True", "TRUE").replace("False", "FALSE") for cell in row])
        writer.writerows([[], [""] * len(row)] if gap else [])
    return text.getvalue()[: -2 if cut else None].replace("\r\n", end).encode(encoding)


@pytest.mark.parametrize(
    "style",
    [
        {"separator": ";", "decimal": ","},
        {"separator": ";"},
        {"separator": "\t", "encoding": "utf-16"},
        {"separator": "\t", "decimal": ",", "encoding": "utf-16"},
        {"decimal": ","},
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
        {"encoding": "cp1252"},
        {"end": "\r"},
        {"gap": True},
        {"cut": True},
        {"before": "My sweep, final\r\n\r\n"},
        {"before": "My sweep;;;;\r\n", "separator": ";", "decimal": ","},
        {"before": "sep=;\r\n", "separator": ";"},
    ],
    ids=str,
)
def test_a_resaved_csv_gives_the_same_table(style, tmp_path):
    expected = read_results(log(tmp_path, RESULTS, loggers=[CSVLogger]))
    rows = files.csv_rows(tmp_path)
    (tmp_path / "progress.csv").write_bytes(resave([list(rows[0]), *(list(row.values()) for row in rows)], **style))
    pd.testing.assert_frame_equal(read_results(tmp_path), expected)


@pytest.mark.parametrize("text", ["a;b\n1.234;2\n", "a;b\n0.5;0,5\n", "a\tb\n1,234\t2\n", "a;b\n1,000;2\n"])
def test_an_ambiguous_number_is_named(text, tmp_path, warned):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.raises(ValueError, match="No results could be read"):
        read_results(tmp_path)
    assert "thousands separator" in warned()[0]


@pytest.mark.parametrize(
    "title",
    ["Sweep,,\nExported,2024,\n", "Sweep\n2024\n", "Of lr, batch size, and seed\n", "Of lr, by hand\n", "a;b;c\n"],
)
def test_any_title_is_passed_over_when_the_header_has_a_step_key(title, tmp_path, warned):
    (tmp_path / "progress.csv").write_text(f"{title}loss,training_iteration\n0.5,3\n0.25,4\n")
    assert read_results(tmp_path)[["step", "loss"]].to_numpy().tolist() == [[3, 0.5], [4, 0.25]]
    assert not warned()


@pytest.mark.parametrize("text", ['"n,loss"\r\n"1,0.5"\r\n', "n,loss;;\r\n1,0.5;;\r\n", '"n,loss"\t\n"1,0.5"\t\n'])
def test_rows_saved_in_one_cell_are_named(text, tmp_path, warned):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.raises(ValueError, match="No results could be read"):
        read_results(tmp_path)
    assert "each row is in a single cell" in warned()[0]


@pytest.mark.parametrize("value", [0.5, [1, 2]])
def test_one_column_may_have_a_comma_in_its_name(value, tmp_path):
    frame = read_results(log(tmp_path, [{"a,b": value}], loggers=[CSVLogger]))
    assert json.loads(str(frame["a,b"][0])) == value


@pytest.mark.parametrize("order", [[5, 4, 3, 2, 1], [2, 1], [2, 5, 1, 4, 3]])
@pytest.mark.parametrize("with_counter", [True, False])
def test_sorted_rows_are_no_restore(order, with_counter, tmp_path, warned):
    header, row = ("iterations_since_restore,", "{0},{0}\n") if with_counter else ("", "{0}\n")
    (tmp_path / "progress.csv").write_text(f"{header}training_iteration\n" + "".join(map(row.format, order)))
    assert list(read_results(tmp_path)["step"]) == order
    assert "sorted" in warned()[0]


@pytest.mark.parametrize(("logger", "name"), [(JsonLogger, "result.json"), (CSVLogger, "progress.csv")])
def test_damaged_and_blank_rows_do_not_shift_the_config(logger, name, tmp_path):
    for numbers in ([1, None, 2, 3], [None, 4, 5], [6, 7]):
        log(tmp_path, [{"n": n} for n in numbers], {"last": numbers[-1]}, loggers=[logger, TF2Logger])
    lines = (tmp_path / name).read_text().splitlines()
    (tmp_path / name).write_text("".join("\0\0\n" if "2" in line or "4" in line else f"{line}\n" for line in lines))
    frame = read_results(tmp_path).dropna()
    assert frame[["n", "config/last"]].to_numpy().tolist() == [[1, 3], [3, 3], [5, 5], [6, 7], [7, 7]]


@pytest.mark.parametrize("cell", ["64,128", "50%", "#NAME?"])
def test_a_formatted_number_stays_text_with_a_warning(cell, tmp_path, warned):
    (tmp_path / "progress.csv").write_text(f'a,b\n"{cell}",0.5\n')
    assert read_results(tmp_path)["a"][0] == cell
    assert cell in warned()[0]


def test_text_among_numbers_is_named(tmp_path, warned):
    (tmp_path / "progress.csv").write_text("loss,n\n(nats),1\n0.5,2\n")
    assert list(read_results(tmp_path)["loss"]) == ["(nats)", 0.5]
    assert "'(nats)' under 'loss'" in warned()[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_resaved_params_file(encoding, tmp_path):
    log(tmp_path, RESULTS[:1])
    (tmp_path / "params.json").write_bytes('{\r\n "name": "é"\r\n}\r\n'.encode(encoding))
    assert list(read_results(tmp_path)["config/name"]) == ["é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("logger", [JsonLogger, CSVLogger])
def test_text_that_is_unlike_prose_does_not_mislead_the_decoding(logger, encoding, tmp_path, warned):
    pieces, rng = ["é", "\x1b[32m", "→", "日本", "😀", "µ", "±", "€", "x", "…", "²"], random.Random(0)
    notes = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(60)]
    for number, note in enumerate(notes):
        directory = log(tmp_path / f"{number:02d}", [{"loss": 0.5, "note": note}], loggers=[logger])
        path = directory / ("result.json" if logger is JsonLogger else "progress.csv")
        path.write_bytes(path.read_bytes().decode().encode(encoding))
    assert list(read_results(tmp_path)["note"]) == notes
    assert not warned()


@pytest.mark.parametrize(("logger", "name"), [(JsonLogger, "result.json"), (CSVLogger, "progress.csv")])
def test_a_file_cut_at_a_lines_end_is_named(logger, name, tmp_path, warned):
    path = log(tmp_path, [{"loss": loss} for loss in (5, 4, 3, 2)], loggers=[logger]) / name
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    assert list(read_results(tmp_path)["loss"]) == [5, 4, 3]
    assert warned() == [f"{path.as_posix()} has only 3 of the 4 results that run.jsonl counts."]


@pytest.mark.parametrize("logger", [JsonLogger, CSVLogger])
@pytest.mark.parametrize("first", [{"a": 1}, {"a": 1, "b": 2}])
def test_results_without_a_value_are_not_missing_ones(logger, first, tmp_path, warned):
    results = [{}, first, {}, {"a": None}, {"a": ""}, {"a": " "}, {"x": 1}, {"a": 2}, {}]
    for _ in range(2):
        read_results(log(tmp_path, results, loggers=[logger], exclude="x"))
    assert not any("has only" in message for message in warned())


@pytest.mark.parametrize("state", ["closed", "live", "copied"])
@pytest.mark.parametrize(
    "results",
    [
        [{"loss": 0.5}, {"monitor": "loss"}, {"loss": 0.4}, {"loss": 0.3}],
        [{"0": 0, "1": 1}] * 2,
        [{"a": 1, "b": 2}, {"a": "b", "b": "a"}, {"a": "a", "b": "b"}, {"a": 3, "b": 4}],
        [{"key": "training_iteration", "n": "x"}, {"key": "y", "n": "z"}],
    ],
)
def test_no_row_of_our_own_csv_is_taken_for_a_header(results, state, tmp_path):
    with UnifiedLogger({}, tmp_path, loggers=[CSVLogger]) as logger:
        for result in results:
            logger.on_result(result)
        if state != "live":
            logger.close()
        if state == "copied" and {"a", "key"}.isdisjoint(results[0]):  # Without the record, those are ambiguous.
            without_record(tmp_path)
        found = read_results(tmp_path).drop(columns=["trial", "step"]).to_dict("records")
    assert [{key: value for key, value in row.items() if not pd.isna(value)} for row in found] == results


@pytest.mark.parametrize("has_record", [True, False])
def test_a_whole_last_row_needs_no_line_end(has_record, tmp_path, warned):
    log(tmp_path, iterations(1, 2, 3), loggers=[CSVLogger])
    path = (tmp_path if has_record else without_record(tmp_path)) / "progress.csv"
    path.write_bytes(path.read_bytes()[:-1])
    assert list(read_results(tmp_path)["loss"]) == [1, 2, 3]
    assert not warned()


def test_a_copy_that_stopped_inside_a_row_is_torn(tmp_path, warned):
    path = log(tmp_path, [{"loss": 0.375}] * 3, loggers=[CSVLogger]) / "progress.csv"
    path.write_text("loss\n0.375\n0.3")
    assert list(read_results(tmp_path)["loss"]) == [0.375]
    assert "may be unfinished" in warned()[0]


def test_a_nul_is_kept_in_text_and_is_damage_in_a_number(tmp_path, warned):
    (path := tmp_path / "log.csv").write_text("step,note,loss\n1,a\0b,0.5\n2,c,0.\0\n3,d,0.25\n")
    assert read_results(path)[["step", "note"]].to_numpy().tolist() == [[1, "a\0b"], [3, "d"]]
    assert "the first is line 3" in warned()[0]


@pytest.mark.parametrize(("loggers", "row"), [([CSVLogger], ",,0.32"), ([CSVLogger, JsonLogger], "2,2,0.32")])
def test_a_formula_below_the_results_is_none_of_them(loggers, row, tmp_path):
    path = log(tmp_path, iterations(1, 2, 3), loggers=loggers) / "progress.csv"
    path.write_text(f"{path.read_text()}{row}\n")
    assert list(read_results(tmp_path)["loss"]) == [1, 2, 3]


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("has_counter", [True, False])
@pytest.mark.parametrize("by", ["training_iteration", "loss", "noise"])
def test_a_restored_run_that_was_sorted_loses_no_row(by, has_counter, has_record, tmp_path, warned):
    rng = random.Random(0)
    for numbers in (range(1, 13), range(8, 16)):
        results = [{**result, "noise": rng.random()} for result in iterations(*numbers)]
        log(tmp_path, results, loggers=[CSVLogger], exclude=() if has_counter else "iterations_since_restore")
    path = (tmp_path if has_record else without_record(tmp_path)) / "progress.csv"
    pd.read_csv(path).sort_values(by, ascending=False).to_csv(path, index=False)
    assert len(read_results(tmp_path)) == 20
    assert "sorted" in warned()[-1]


@pytest.mark.parametrize(
    "damaged", ['{"a":1,"b":}', '{"a":1,"b":2,3}', '{"a":1,"b":2', 'x{"a":1,"b":2', '{"a":\0,"b":3}']
)
def test_a_damaged_line_among_many_alike_is_left_out(damaged, tmp_path, warned):
    lines = ['{"a":1,"b":2}'] * 1000
    (tmp_path / "result.json").write_text("\n".join([*lines, damaged, *lines, ""]))
    assert list(read_results(tmp_path, include="b")["b"]) == [2] * 2000
    assert "line 1001" in warned()[0]


@pytest.mark.parametrize("last", [105.55, "a long note without any comma in it at all"])
@pytest.mark.parametrize("block_bytes", [16, 2**22])
def test_a_closed_csv_cut_inside_its_last_cell_loses_that_row(last, block_bytes, tmp_path, monkeypatch, warned):
    set_limit(monkeypatch, "BLOCK_BYTES", block_bytes)
    path = log(tmp_path, iterations(1, 2, 3, last=last), loggers=[CSVLogger]) / "progress.csv"
    whole = path.read_bytes()
    for kept in (0, 1, len(str(last)) - 1):
        path.write_bytes(whole[: whole.rindex(b",") + 1 + kept])
        assert list(read_results(tmp_path)["last"]) == [last] * 2
        assert "may be unfinished" in warned()[-1]
        with pytest.raises(ValueError, match="Results are missing"):
            read_results(tmp_path, strict=True)
    log(tmp_path, iterations(3, last=last), loggers=[CSVLogger])
    assert list(read_results(tmp_path)["last"]) == [last] * 3


@pytest.mark.parametrize(("end", "rows"), [("\r\n", 4), ("\n", 40)])
def test_a_csv_that_a_spreadsheet_shortened_needs_no_last_line_end(end, rows, tmp_path, warned):
    path = log(tmp_path, iterations(*range(1, rows + 1)), loggers=[CSVLogger]) / "progress.csv"
    path.write_bytes(end.join(path.read_text().replace(".0", "").splitlines()).encode())
    assert list(read_results(tmp_path, strict=True)["loss"]) == [*range(1, rows + 1)]
    assert not warned()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("progress.csv", "step,x\n1,2\n"), ("result.json", '{"x": "é"}\n')])
def test_utf16_without_its_mark_is_refused_by_name(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match="UTF-16 without a byte-order mark"):
        read_results(tmp_path)
