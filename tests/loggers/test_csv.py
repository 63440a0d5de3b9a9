import codecs
import csv
import io
import os

import pandas as pd
import pytest
from support import files
from support.logs import log as log_with

from tune_loggers import CSVLogger


@pytest.fixture
def log(tmp_path):
    return lambda *results, **options: files.csv_rows(log_with(tmp_path, results, loggers=[CSVLogger], **options))


def test_late_keys_get_columns(log):
    assert log({"loss": 1.0, "custom": {}}, {"loss": 0.5, "val": {"acc": 0.9}, "custom": {"angle": 0.2}}) == [
        {"loss": "1.0", "val/acc": "", "custom/angle": ""},
        {"loss": "0.5", "val/acc": "0.9", "custom/angle": "0.2"},
    ]


def test_ppo_results_are_exact(log, tmp_path):
    log(*files.ppo_results())
    exact = {"float_precision": "round_trip"} if pd.__version__.startswith("2.") else {}
    ours = pd.read_csv(tmp_path / "progress.csv", **exact)
    expected = pd.json_normalize(files.ppo_results(), sep="/")
    pd.testing.assert_frame_equal(ours, expected, check_like=True, check_exact=True, check_dtype=False)


def test_fieldnames_fix_columns_and_order_from_then_on(log, tmp_path):
    rows = log({"a": 1, "b": 2, "c": 3, "csv_fieldnames": ("c", "a")}, {"a": 4, "b": 5, "c": 6})
    assert [list(row.items()) for row in rows] == [[("c", "3"), ("a", "1")], [("c", "6"), ("a", "4")]]
    assert files.json_rows(log_with(tmp_path / "json", [{"a": 1, "csv_fieldnames": ["a"]}])) == [{"a": 1}]


def test_late_fieldnames_reorder_but_drop_no_old_cell(log):
    rows = log({"a": "x,y", "b": 2}, {"a": 3, "b": 4, "csv_fieldnames": ["b"]})
    assert [list(row.items()) for row in rows] == [[("b", "2"), ("a", "x,y")], [("b", "4"), ("a", "")]]


@pytest.mark.any_version
def test_fieldnames_that_keep_changing_do_not_rewrite_for_every_row(log, monkeypatch):
    cells = {n: f"n{n}" * 400 for n in range(1000, 2000)}  # Together they are large beside the 4 MiB of free rewrites.
    rewritten, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: rewritten.append(os.path.getsize(old)) or replace(old, new))
    rows = log(*({"a": cell, "b": cell, "csv_fieldnames": ["ab"[n % 2]]} for n, cell in cells.items()))
    assert rows == [{"b": cell, "a": ""} if n % 2 else {"b": "", "a": cell} for n, cell in cells.items()]
    assert list(rows[0]) == ["b", "a"]
    assert sum(rewritten) < 12 * max(rewritten)


def test_bad_fieldnames_are_ignored(log, warned):
    assert log({"a": 1, "csv_fieldnames": "a,b"}) == [{"a": "1"}]
    assert "csv_fieldnames" in warned()[0]


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@x", "\tx", " =x", "'=x"])
def test_formulas_stay_text(text, log):
    log({text: text, "n": -1})
    assert log({text: text, "n": -2}) == [{f"'{text}": f"'{text}", "n": n} for n in ("-1", "-2")]


def test_odd_names_and_cells_are_found_again(log):
    result = {"a\0": "b\0c", "": None, "__late_columns__": 1, "x;y": 'q"\r\n'}
    log(result)
    expected = {"a\\x00": "b\\x00c", "(empty)": "", "__late_columns__ (2)": "1", "x;y": 'q"\r\n'}
    assert log(result) == [expected] * 2


def test_rows_without_values_are_still_rows(log, tmp_path):
    log({"a": None}, {})
    assert len(pd.read_csv(tmp_path / "progress.csv")) == 2


def test_reopening_matches_columns_by_name(log):
    log({"loss": 1.0})
    assert log({"ret": 9, "loss": 0.5}) == [{"loss": "1.0", "ret": ""}, {"loss": "0.5", "ret": "9"}]


def test_an_empty_file_gets_a_header(log, tmp_path):
    (tmp_path / "progress.csv").touch()
    assert log({"a": 1}) == [{"a": "1"}]


@pytest.mark.parametrize(
    ("content", "end"),
    [
        (b"a,b\r\n1,x\r\n", b"\r\n"),
        (codecs.BOM_UTF8 + b'"a","b"\n1,"x"\n', b"\n"),
        (codecs.BOM_UTF8 + b"a,b\r\n1,x", b"\r\n"),
        (b"a,b\r\n\r\n1,x\r", b"\r\n"),
    ],
)
def test_a_resaved_file_is_continued_in_its_own_style(content, end, log, tmp_path, warned):
    (tmp_path / "progress.csv").write_bytes(content)
    assert log({"b": "y", "a": 2}, {"c": 3}) == [
        {"a": "1", "b": "x", "c": ""},
        {"a": "2", "b": "y", "c": ""},
        {"a": "", "b": "", "c": "3"},
    ]
    stored = (tmp_path / "progress.csv").read_bytes()
    assert stored.count(end) == stored.count(b"\n") == 4
    assert stored.startswith(codecs.BOM_UTF8) == content.startswith(codecs.BOM_UTF8)
    assert warned() == []


def test_a_stray_quote_is_not_taken_for_a_tear(log, tmp_path):
    (tmp_path / "progress.csv").write_bytes(b'a,b\n1,5" disk\n2,x\n')
    assert [row["a"] for row in log({"a": 3})] == ["1", "2", "3"]


@pytest.mark.parametrize(
    "content",
    [
        b"a;b\r\n1,5;2\r\n",
        b'"a";"b"\n1;2\n',
        b"a\tb\n1\t2\n",
        b"a,b\r1,2\r",
        b'a,b\n"1,5",2\n',
        b"sep=;\na;b\n",
        b"My results,\na,b\n1,2\n",
        b"My results\na,b\n1,2\n",
        b"a,b\n1,2\n9,1,2\n",  # as Ray leaves it when a key appears after a restore
        "a,b\n1,é\n".encode("cp1252"),
        "a,b\n1,2\n".encode("utf-16"),
    ],
)
def test_another_dialect_is_set_aside_whole(content, log, tmp_path, warned):
    (tmp_path / "progress.1.csv").write_text("earlier")
    (tmp_path / "progress.csv").write_bytes(content)
    assert log({"a": 0.5}) == [{"a": "0.5"}]
    assert (tmp_path / "progress.2.csv").read_bytes() == content
    (message,) = warned()
    assert "progress.2.csv" in message


def test_a_file_resaved_while_the_run_goes_on(tmp_path):
    path = tmp_path / "progress.csv"
    with CSVLogger({}, tmp_path) as logger:
        logger.on_result({"a": 1, "b": 2})
        path.write_bytes(b"b,a\n2,1\n")
        logger.on_result({"a": 3, "b": 4})
        assert path.read_bytes() == b"b,a\n2,1\n4,3\n"
        path.write_bytes(path.read_bytes().replace(b",", b";"))
        logger.on_result({"a": 5, "b": 6})
    assert path.read_bytes() == b"a,b\n5,6\n"
    assert (tmp_path / "progress.1.csv").read_bytes() == b"b;a\n2;1\n4;3\n"


@pytest.mark.slow
@pytest.mark.any_version
def test_a_new_key_on_every_result_is_cheap_and_loses_nothing(tmp_path, monkeypatch):
    rewritten, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: rewritten.append(os.path.getsize(old)) or replace(old, new))
    results = [{"pad": "p" * 2000, f"k{n}": f'{n},"'} for n in range(1500)]
    abandoned = CSVLogger({}, tmp_path)
    for result in results[:1000]:
        abandoned.on_result(result)
    assert "__late_columns__" in files.csv_rows(tmp_path)[0]
    log_with(tmp_path, results[1000:], loggers=[CSVLogger])

    assert [{key: cell for key, cell in row.items() if cell} for row in files.csv_rows(tmp_path)] == results
    assert next(csv.reader(io.StringIO((tmp_path / "progress.csv").read_text()))) == [
        "pad",
        *(f"k{n}" for n in range(1500)),
    ]
    assert sum(rewritten) < 25 * rewritten[-1]  # A rewrite per result would make it 700.


def test_reopening_without_escapes_and_with_commas_in_text(log, warned):
    result = {"'=x": "64,64", "lr": 1e-7}
    log(result, escape_formulas=False)
    assert log(result, escape_formulas=False) == [{"'=x": "64,64", "lr": "1e-7"}] * 2
    assert warned() == []
