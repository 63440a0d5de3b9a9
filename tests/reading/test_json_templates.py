"""JSON lines that are read by templates give what Python's parser gives, and are seldom parsed by it."""

import json
import math
import tempfile
from pathlib import Path
from unittest import mock

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import files
from support.limits import set_limit
from support.tables import exactly

from tune_loggers import read_results


@pytest.mark.parametrize(
    "rows",
    [
        [{"a": 2**64 + 1}],
        [{"a": 2**53 + 1}, {"a": 0.5}],
        [{"a": "2020-01-02"}],
        [{"a": "NaN", "b": math.nan, "Infinity": 1}],
        [{"a": math.inf}, {}, {"a": -math.inf}, {"a": 1.0101010101e307}],
        [{"a": [1, 2.5]}],
        [{"a": [{"x": 1}, {"y": 2}]}],
        [{"a/b": 1, "a": {"b": 2}}],
        [{"a": {"b": 1}}, {"a": 2}],
        [{"a": "\udc80", "": 1}],
        [{"a": None}, {"a": {"b": 1}}],
        [{"a": {"x": 1}, "z": 1}, {"late": None}, {"b": 1, "a": {"y": "2020-01-02"}, "late": 1}],
        [{"g": {"a": 1, "b": 2}, "c": 3}, {"g": {"a": 1}, "b": 2, "c": 3}, {"g": {"a": {}, "b": 2}, "c": 3}],
        [{"a_long_name_that_differs_late_1": 1}, {"a_long_name_that_differs_late_2": 2}],
        [{"a": 'x":', "b": 1}, {"a": 1, "c": 2, "b": 1}, {"a": ":", "b": "1,2"}],
        [{"a": 1, "config": {"lr": 1, "l": [{"x": 1}]}}, {"a": 2, "config": {"lr": 2, "l": [{"x": 1}]}}, {"a": 3}],
        [{"a": ["NaN"], "b": [math.nan], "c": [0.5]}],
        [{"a": [[1], []], "b": {"c": None, "d": math.nan}}, {"b": {"d": 0.1}, "e": ["x"]}],
    ],
)
def test_templates_and_python_read_json_alike(rows, tmp_path, monkeypatch, warned):
    (tmp_path / "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows for _ in range(10)))
    set_limit(monkeypatch, "_MIN_TEMPLATE_BYTES", 0)
    either = exactly(tmp_path)
    set_limit(monkeypatch, "_MIN_LINES", math.inf)
    assert either == exactly(tmp_path)
    assert all("only row numbers" in warning for warning in warned())


ODD_LINES = [
    b"{}",
    b"",
    b"0.5}",
    b'{"a":7,"b":8',
    b'{"a":7\n5,"b":8}',
    b'{"a":7}',
    b'{"b":8}',
    b'{"a":7,"c":8}',
    b'{"a":"x:y"}',
    b'{"a":"x:y","b":8}',
    b'{"a":7,"b":"%s"}' % (b"long" * 20),
    b'{"a":7,"b":8,"c":9,"d":10}',
    b'{"a":7,"b":8}{"a":9,"b":10}',
    b' {"a":7,"b":8}\r',
]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from(ODD_LINES)), max_size=3), st.sampled_from([1, 20]))
@pytest.mark.any_version
def test_a_few_odd_lines_among_like_ones_are_read_as_python_reads_them(odd_lines, key_length):
    lines = [b'{"a":%d,"b":0.%d}' % (n, n) for n in range(12)]
    for place, line in odd_lines:
        lines.insert(place, line)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        Path(directory, "result.json").write_bytes(b"\n".join([*lines, b""]).replace(b'b"', b"b" * key_length + b'"'))
        set_limit(patch, "_MIN_TEMPLATE_BYTES", 0)
        by_templates = [read_results(directory, include=name).to_csv() for name in ("a", "b*", "c", "*")]
        set_limit(patch, "_MIN_LINES", math.inf)
        assert by_templates == [read_results(directory, include=name).to_csv() for name in ("a", "b*", "c", "*")]


def test_a_file_is_read_alike_after_one_with_the_same_keys_and_other_spacing(tmp_path):
    values = [0.5] * 999 + ["nan"]  # as C's printf spells it
    for name, space in [("compact", ""), ("spaced", " ")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text("".join(f'{{"loss":{space}{value}}}\n' for value in values))
    assert [len(read_results(tmp_path / name)) for name in ("compact", "spaced")] == [1000, 1000]


@pytest.fixture
def parse_count(monkeypatch):
    """How many texts have been turned into Python objects, which is the slow path."""
    for parser in (json, orjson):
        monkeypatch.setattr(parser, "loads", mock.Mock(wraps=parser.loads))
    return lambda: json.loads.call_count + orjson.loads.call_count


def test_results_with_nan_dates_and_lists_take_the_fast_path(tmp_path, parse_count):
    data = (files.DATA / "ppo_cartpole_results.jsonl").read_bytes() * 20
    data += b'{"x": -Infinity, "in": {"day": "2020-01-02"}, "list": [0.5, 0.25]}\n' * 100
    (tmp_path / "result.json").write_bytes(data)
    frame = read_results(tmp_path, all_rows=True)
    assert parse_count() < 50
    assert frame[["in/day", "list"]].iloc[-1].tolist() == ["2020-01-02", "[0.5,0.25]"]
    texts = {name: texts for name, *_, texts in exactly(tmp_path, all_rows=True)}
    assert texts["x"] == ("",) * 100 + ("-inf",) * 100
    assert texts["learners/default_policy/num_trainable_parameters"][1].lower() == "nan"


def test_many_columns_of_numbers_take_the_fast_path(tmp_path, monkeypatch, parse_count):
    set_limit(monkeypatch, "_MIN_TEMPLATE_BYTES", 0)
    results = [{"a": n, "b": n / 2, "c": 0.5, "late": n or 0.5, "text": "x"} for n in range(99)]
    (tmp_path / "result.json").write_text("".join(json.dumps(result) + "\n" for result in results))
    assert read_results(tmp_path).iloc[:, 2:].to_dict("records") == results
    assert parse_count() == 2  # one line, and the column of text
