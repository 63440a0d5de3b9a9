"""No value ends a run or costs a neighbouring one."""

import argparse
import bisect
import collections
import copy
import dataclasses
import enum
import functools
import json
import math
import pickle
import threading
import types
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import files
from support.logs import ALL, log

from tune_loggers import JsonLogger, UnifiedLogger, to_tf_values


class Level(enum.IntEnum):
    HIGH = 3


class Hostile:
    def __str__(self):
        raise RuntimeError

    __repr__ = to_dict = __str__


def assert_is_the_number(logdir, number):
    assert files.scalars(logdir)["x"] == [(1, number)]
    assert files.csv_rows(logdir) == [{"x": str(number)}]
    assert repr(files.json_rows(logdir)) == repr([{"x": number}])


@pytest.mark.parametrize(
    ("value", "number"),
    [
        *(
            (kind(0.5), 0.5)
            for kind in (np.float16, np.float32, np.float64, np.longdouble, np.array, Decimal, Fraction)
        ),
        *((kind(3), 3) for kind in (np.uint8, np.int16, np.int32, np.int64, np.uint64, Level)),
        (np.bool_(True), True),
        (np.float32(0.1), float(np.float32(0.1))),
    ],
)
def test_any_real_number(value, number, tmp_path, warned):
    for attempt in ("first", "again"):  # numpy's types take a quicker way once one has been seen.
        assert_is_the_number(log(tmp_path / attempt, [{"x": value}]), number)
    assert warned() == []


@pytest.mark.full
def test_tensors(tmp_path):
    import tensorflow as tf
    import torch

    tensors = [torch.tensor([0.5], requires_grad=True), torch.tensor(0.5, dtype=torch.bfloat16)]
    tensors += [tf.constant([[0.5]]), tf.Variable(0.5), tf.constant(0.5, tf.bfloat16)]
    for index, tensor in enumerate(tensors):
        assert_is_the_number(log(tmp_path / str(index), [{"x": tensor}]), 0.5)
    kinds = {"int": torch.tensor(2**62 + 1), "flag": torch.tensor([True]), "narrow": torch.tensor(0.1)}
    exact = {"int": 2**62 + 1, "flag": True, "narrow": 0.10000000149011612}
    assert repr(files.json_rows(log(tmp_path / "kinds", [kinds]))) == repr([exact])
    assert files.json_rows(log(tmp_path / "many", [{"x": torch.arange(3)}])) == [{"x": [0, 1, 2]}]


class OnDevice:
    """Like a CuPy array, it refuses to become a numpy array unless it is asked to."""

    __cuda_array_interface__ = None

    def __init__(self, values):
        self.get = lambda: np.array(values, np.float32)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


class Distributed:
    """Like a DTensor of one element, it has ``item`` and refuses ``numpy``."""

    shape = ()

    def __array__(self, *args, **kwargs):
        raise RuntimeError(".numpy() is not supported for tensor subclasses.")

    numpy = __array__
    detach = cpu = to_dense = to_local = lambda self: self
    numel = lambda self: 1  # noqa: E731
    item = lambda self: 0.5  # noqa: E731


@pytest.mark.parametrize("tensor", [OnDevice(0.5), OnDevice([0.5]), Distributed()])
def test_a_scalar_on_a_gpu_or_across_processes(tensor, tmp_path, warned):
    assert_is_the_number(log(tmp_path, [{"x": tensor}]), 0.5)
    assert warned() == []


def test_an_array_on_a_gpu(tmp_path):
    assert files.json_rows(log(tmp_path, [{"x": OnDevice([1, 2])}])) == [{"x": [1, 2]}]


@pytest.mark.slow
def test_non_finite_numbers_are_read_back_by_pandas_and_ray(tmp_path, warned):
    from ray.tune import Result

    result = {"a": math.nan, "b": math.inf, "c": -np.float64("inf"), "d": np.float32("nan"), "e": None, "f": "null"}
    log(tmp_path, [{**result, "g": [math.nan, None]}])
    assert repr(files.json_rows(tmp_path)[0]["g"]) == "[nan, None]"
    for frame in (pd.read_csv(tmp_path / "progress.csv"), Result.from_path(tmp_path).metrics_dataframe):
        np.testing.assert_array_equal(frame[list("abcd")], [[math.nan, math.inf, -math.inf, math.nan]])
    assert [files.json_rows(tmp_path)[0][key] for key in "ef"] == [None, "null"]
    assert warned() == []


def test_large_values_are_exact(tmp_path):
    log(tmp_path, [{"a": 2**64, "b": 1e300, "c": np.arange(2000), "d": [2**70], "e": 10**5000, "f": [10**5000]}])
    row = {"a": 2**64, "b": 1e300, "c": list(range(2000)), "d": [2**70], "f": [hex(10**5000)]}
    assert files.json_rows(tmp_path) == [{**row, "e": hex(10**5000)}]
    assert {key: json.loads(cell) for key, cell in files.csv_rows(tmp_path)[0].items() if key != "e"} == row


def test_keys_become_text_in_every_file(tmp_path):
    odd = {0: 1, "e": {(0, 1): 1, np.int64(2): 3}}
    log(tmp_path, [odd, {True: 1}, {1: 1}, {1.0: 1}], config=odd)
    assert files.json_rows(tmp_path) == [{"0": 1, "e": {"(0, 1)": 1, "2": 3}}, {"True": 1}, {"1": 1}, {"1.0": 1}]
    assert files.params(tmp_path) == files.json_rows(tmp_path)[0]
    tags = ["0", "e/(0, 1)", "e/2", "True", "1", "1.0"]
    assert list(files.csv_rows(tmp_path)[0]) == list(files.scalars(tmp_path)) == tags


def test_keys_with_percent_signs(tmp_path):
    result = {"100%": 1, "%b": {"%%": "%s"}}
    assert files.json_rows(log(tmp_path, [result])) == [result]


def test_clashing_keys_are_both_kept_whatever_their_order(tmp_path, warned):
    log(tmp_path, [{"a/b": 1, "a": {"b": 2}}, {"a": {"b": 2}, "a/b": 1}])
    assert files.csv_rows(tmp_path) == [{"a/b": "2", "a/b (2)": "1"}] * 2
    assert files.scalars(tmp_path) == {"a/b": [(1, 2), (2, 2)], "a/b (2)": [(1, 1), (2, 1)]}
    assert files.json_rows(tmp_path) == [{"a/b": 1, "a": {"b": 2}}] * 2
    assert len(warned()) == 1
    assert files.json_rows(log(tmp_path / "text", [{1: "number", "1": "text"}])) == [{"1 (2)": "number", "1": "text"}]


@dataclasses.dataclass
class Point:
    a: int = 1


class Settings:
    def to_dict(self):
        return {"a": 1}


@pytest.mark.parametrize(
    "mapping",
    [
        collections.OrderedDict(a=1),
        collections.UserDict(a=1),
        types.MappingProxyType({"a": 1}),
        argparse.Namespace(a=1),
        Point(),
        Settings(),
    ],
)
def test_any_mapping(mapping, tmp_path):
    log(tmp_path, [mapping, {"in": mapping}], config=mapping)
    assert files.json_rows(tmp_path) == [{"a": 1}, {"in": {"a": 1}}]
    assert files.params(tmp_path) == {"a": 1}


def cycle():
    value = {"ok": 2}
    value["left"] = value["right"] = value
    return value


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


LONG = [pytest.mark.slow, pytest.mark.any_version]
ODD = {
    "cycle": cycle,
    "list cycle": lambda: (items := [], items.append(items))[0],
    "deep dict": lambda: nested(5000, lambda value: {"k": value}),
    "deep list": lambda: nested(5000, lambda value: [value]),
    "web of lists": lambda: nested(60, lambda value: [value, value]),
    "web of dicts": lambda: nested(60, lambda value: {"a": value, "b": value}),
    "too many keys": lambda: dict.fromkeys(range(100_001), 1),
    "vast range": lambda: range(10**12),
    "vast array": lambda: np.broadcast_to(0.0, (10**6, 10**6)),
    "hostile": Hostile,
    "words": lambda: ["a", "b"],
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=LONG if "web" in n else ()) for n in ODD])
def test_what_cannot_be_held_is_named_and_spares_its_neighbours(name, tmp_path, warned):
    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        logger.on_result({"before": 1, "odd": ODD[name](), "after": 2})
    assert {"before", "after"} <= set(files.scalars(tmp_path))
    assert files.csv_rows(tmp_path)[0]["after"] == "2"
    assert files.json_rows(tmp_path)[0]["after"] == 2
    assert warned()
    assert all("'odd" in message for message in warned())


@pytest.mark.parametrize("name", ["cycle", "list cycle", "deep dict", "hostile"])
def test_odd_configs(name, tmp_path):
    log(tmp_path, [{"x": 1}], config={"odd": ODD[name](), "lr": 0.5})
    assert files.params(tmp_path)["lr"] == files.hparams(tmp_path)["lr"] == 0.5
    assert pickle.loads((tmp_path / "params.pkl").read_bytes())["lr"] == 0.5


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ("a\udc80", "a\\udc80"),
        (b"\xffb", "\\xffb"),
        (1 + 2j, "(1+2j)"),
        ({2, 1}, [1, 2]),
        (np.array(["a", "b"]), ["a", "b"]),
        (np.ma.array([1.0, 2.0], mask=[0, 0]), [1.0, 2.0]),
        (np.datetime64("2020-01-02"), "2020-01-02"),
        (np.arange(4, dtype=">f2")[::2], [0.0, 2.0]),
        (object(), "<object object>"),
        ({"\udc80": {"": 1}}, {"\\udc80": {"": 1}}),
    ],
)
def test_other_values(value, stored, tmp_path):
    assert files.json_rows(log(tmp_path, [{"x": value}])) == [{"x": stored}]


def test_an_array_too_long_for_text_is_still_a_histogram(tmp_path, warned):
    log(tmp_path, [{"x": np.zeros(10_000_001, np.uint8), "y": 1}], arrays="inline")
    assert files.json_rows(tmp_path) == [{"x": None, "y": 1}]
    assert list(files.values(tmp_path, "histograms")) == ["x"]
    assert len(warned()) == 1


def test_an_unpicklable_config_value_costs_only_itself(tmp_path, warned):
    log(tmp_path, [{"x": 1}], config={"lock": threading.Lock(), "f": lambda x: x + 1})
    assert pickle.loads((tmp_path / "params.pkl").read_bytes())["f"](1) == 2
    (message,) = warned()
    assert "lock" in message


@pytest.mark.any_version
def test_a_config_that_is_just_too_deep_to_pickle(tmp_path):
    def nested(depth):
        return functools.reduce(lambda inner, _: {"in": inner}, range(depth), 0)

    def is_too_deep(depth):
        try:
            return not pickle.dumps(nested(depth))
        except RecursionError:
            return True

    too_deep = bisect.bisect(range(20_000), False, key=is_too_deep)
    for depth in range(too_deep - 20, too_deep + 5):
        log(tmp_path, [], config={"lr": depth, "odd": nested(depth)}, loggers=[JsonLogger])
        assert pickle.loads((tmp_path / "params.pkl").read_bytes())["lr"] == depth


def test_a_config_value_that_cannot_even_be_inspected(tmp_path):
    log(tmp_path, [{"x": 1}], config={"lr": 1, "in": [weakref.proxy(set())]})
    assert files.params(tmp_path)["lr"] == pickle.loads((tmp_path / "params.pkl").read_bytes())["lr"] == 1
    assert files.scalars(tmp_path) == {"x": [(1, 1)]}


def test_something_that_is_no_result_is_skipped(tmp_path, warned):
    assert files.json_rows(log(tmp_path, [None, {"x": 1}])) == [{"x": 1}]
    assert "must be a mapping" in warned()[0]


def test_a_reused_dict_is_read_afresh(tmp_path):
    result = {"a": {"x": 0}, "list": []}
    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        for count in range(3):
            result["a"]["x"] = count
            result["list"].append(count)
            logger.on_result(result)
    assert files.json_rows(tmp_path) == [{"a": {"x": n}, "list": list(range(n + 1))} for n in range(3)]


def test_to_tf_values():
    result = {"a": {"b": np.float64(0.5), "c": np.uint8(2)}, "text": "x", "list": np.ones(1), "flag": True}
    assert repr(to_tf_values(result, ["p"])) == "[('p/a/b', 0.5), ('p/a/c', 2), ('p/flag', True)]"


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=6)
KEYS = st.sampled_from("abc") | TEXT.filter(lambda key: key and "/" not in key)
LEAVES = st.floats() | st.integers() | st.booleans() | st.none() | TEXT | st.lists(st.floats(), max_size=3)
TREES = st.recursive(LEAVES, lambda children: st.dictionaries(KEYS, children, max_size=4), max_leaves=10)


def flat(tree, prefix=""):
    for key, value in tree.items():
        yield from flat(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]


@given(st.lists(st.lists(st.dictionaries(KEYS, TREES, max_size=4), max_size=3), min_size=1, max_size=3))
@pytest.mark.slow
def test_any_nested_results_come_back_across_reopenings(tmp_path_factory, sessions):
    logdir = tmp_path_factory.mktemp("run")
    count = iter(range(1, 100))
    sessions = [[{**result, "training_iteration": next(count)} for result in results] for results in sessions]
    results = copy.deepcopy([result for results in sessions for result in results])
    for session in sessions:
        log(logdir, session, escape_formulas=False)
    assert repr([result for session in sessions for result in session]) == repr(results)
    assert repr(files.json_rows(logdir)) == repr(results)
    curves = files.scalars(logdir)
    for result, row in zip(results, files.csv_rows(logdir) if results else [], strict=True):
        for tag, value in flat(result):
            cell = row.pop(tag)
            if isinstance(value, (float, list)):
                assert repr(float(cell) if isinstance(value, float) else json.loads(cell)) == repr(value)
            else:
                assert cell == ("" if value is None else str(value))
            if isinstance(value, float):
                points = dict(curves.get(tag) or curves[f"{tag} (scalars)"])
                with np.errstate(over="ignore"):
                    np.testing.assert_equal(points[result["training_iteration"]], np.float32(value))
        assert not any(row.values())


def test_keys_that_subclass_str(tmp_path):
    pet = enum.Enum("Pet", {"DOG": "dog"}, type=str)
    log(tmp_path, [{"acc": {np.str_("cat"): 1, pet.DOG: 2}}, {"acc": {"cat": 1, "dog": 2}}])
    assert files.csv_rows(tmp_path) == [{"acc/cat": "1", "acc/dog": "2"}] * 2
    assert files.json_rows(tmp_path) == [{"acc": {"cat": 1, "dog": 2}}] * 2


def test_pandas_objects(tmp_path, warned):
    result = {
        "list": pd.Series([1, 2, 3], [0, 0, 1]),
        "named": pd.Series([1, 2], ["a", "a"]),
        "table": pd.DataFrame({"c": [1, 2]}),
    }
    log(tmp_path, [result], config={"data": pd.DataFrame(np.zeros((5000, 10)))})
    assert files.json_rows(tmp_path) == [{"list": [1, 2, 3], "named": {"a": 1, "a (2)": 2}, "table": {"c": [1, 2]}}]
    assert list(files.hparams(tmp_path)) == ["data"]
    assert "'data' is not logged" in warned()[0]


def test_an_unreadable_entry_spares_the_others(tmp_path, warned):
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return 1 / self.data[key]

    assert files.json_rows(log(tmp_path, [Lazy(bad=0, ok=2)]))[0]["ok"] == 0.5
    assert "'bad'" in warned()[0]
