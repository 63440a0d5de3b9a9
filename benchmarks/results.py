"""CSV, JSON and TensorBoard per result, beside Ray's three callbacks."""

import json
import os
from functools import partial
from types import SimpleNamespace

import pandas as pd
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

from benchmarks import workloads
from benchmarks.measure import Stopwatch, bytes_on_disk, compare, duration, report, require_same, scalars, scaled
from tune_loggers import LOGGERS, JsonLogger, UnifiedLogger, logger_callbacks


class Trial(SimpleNamespace):
    """What the callbacks read of a trial. The sweep benchmark uses real ones."""

    __hash__ = object.__hash__

    def __init__(self, directory):
        super().__init__(local_path=str(directory), config={}, checkpoint=None, evaluated_params={})

    def init_local_path(self):
        os.makedirs(self.local_path, exist_ok=True)


def rays_callbacks():
    return [CSVLoggerCallback(), JsonLoggerCallback(), TBXLoggerCallback()]


def per_result(make_callbacks, results, directory):
    """Seconds per result, over a trial's whole life: its start and end are included."""
    callbacks, trial = make_callbacks(), Trial(directory)
    with Stopwatch() as watch:
        for callback in callbacks:
            callback.on_trial_start(0, [], trial)
        for result in results:
            for callback in callbacks:
                callback.on_trial_result(0, [], trial, result)
        for callback in callbacks:
            callback.on_trial_complete(0, [], trial)
    return watch.seconds / len(results), bytes_on_disk(directory) / len(results)


def check_same(directories):
    theirs, ours = directories["ray"], directories["ours"]

    def json_numbers(directory):  # Classes and other objects in a config are described in other words.
        frame = pd.json_normalize([json.loads(line) for line in (directory / "result.json").open()], sep="/")
        return frame.columns.tolist(), repr(frame.select_dtypes(["number", "bool"]).to_numpy().tolist())

    require_same(json_numbers(theirs), json_numbers(ours), "JSON")
    rays_table = pd.read_csv(theirs / "progress.csv")  # It lacks the late columns.
    pd.testing.assert_frame_equal(pd.read_csv(ours / "progress.csv")[rays_table.columns], rays_table)
    bookkeeping = ("done", "time_since_restore", "iterations_since_restore")
    rays_points = [point for point in scalars(theirs, "ray/tune/") if point[0] not in bookkeeping]
    require_same(rays_points, scalars(ours), "scalars")


def floor(results, sizes, directory):
    """One walk of the dict, and three writes of as many bytes as ours, to files that stay open."""

    def walk(mapping, values):
        for value in mapping.values():
            if type(value) is dict:
                walk(value, values)
            else:
                values.append(value)

    writes = [
        (os.open(directory / str(index), os.O_WRONLY | os.O_CREAT), bytes(size)) for index, size in enumerate(sizes)
    ]
    with Stopwatch() as watch:
        for result in results:
            walk(result, [])
            for descriptor, data in writes:
                os.write(descriptor, data)
    for descriptor, _ in writes:
        os.close(descriptor)
    return watch.seconds / len(results), 0


def measure(name, results, with_floor=False):
    ours = partial(logger_callbacks, step_key="training_iteration")  # Ray's axis, so that the points compare
    contenders = {"ours": partial(per_result, ours, results), "ray": partial(per_result, rays_callbacks, results)}
    sizes = []

    def check(directories):
        check_same(directories)
        paths = [path for path in directories["ours"].iterdir() if not path.name.startswith("params")]
        sizes.extend(path.stat().st_size // len(results) for path in paths)

    if with_floor:
        contenders["floor"] = partial(floor, results, sizes)
    medians = compare(contenders, check)
    report(f"Per result, {name}", "Ray's callbacks", medians["ray"][0], medians["ours"][0])
    notes = f"    bytes on disk per result: {medians['ours'][1]:,.0f}; Ray's: {medians['ray'][1]:,.0f}"
    print(notes + (f"; floor: {duration(medians['floor'][0])}" if with_floor else ""))


def torch_scalars():
    """Beside the same values as floats, and beside the user's own ``item()``."""
    import torch

    floats = [{f"m{key}": at + key / 4 for key in range(100)} for at in range(scaled(600))]
    tensors = [{key: torch.tensor(value) for key, value in result.items()} for result in floats]

    def contender(results, prepare=dict):
        def log(directory):
            with Stopwatch() as watch, UnifiedLogger({}, directory, loggers=[*LOGGERS, JsonLogger]) as logger:
                for result in results:
                    logger.on_result(prepare(result))
            return watch.seconds / len(results)

        return log

    def check(directories):
        require_same(*((directories[name] / "result.json").read_bytes() for name in ("ours", "floats")), "results")

    own_items = contender(tensors, lambda result: {key: value.item() for key, value in result.items()})
    medians = compare({"ours": contender(tensors), "floats": contender(floats), "item()": own_items}, check, rounds=9)
    for peer in ("floats", "item()"):
        report("100 torch scalars on the CPU", peer, medians[peer], medians["ours"])


def run():
    torch_scalars()
    measure("100 nested floats", workloads.nested_floats(100, scaled(600)), with_floor=True)
    measure("stored PPO results", workloads.in_rotation(workloads.stored_ppo(), scaled(500)), with_floor=True)
    measure("10 floats", workloads.nested_floats(10, scaled(3000)))
    measure("1,000 floats", workloads.nested_floats(1000, scaled(100)))
    measure("live PPO results", workloads.in_rotation(workloads.live_ppo(), scaled(400)))
