"""Experiments that release 380c513 left after Ctrl-C. These files are never to be regenerated.

One trial had finished. The other had three results, and a checkpoint of the second. Ray's own pickles in them load
only with the Python that wrote them, and with a similar Ray and pyarrow, so there is a sample for each tested Ray.
"""

import shutil
import sys

import pytest
import ray
from packaging.version import Version
from ray import tune
from support import files
from support.sweeps import logged_ids
from support.trainables import Counting

from tune_loggers import describe_trial, read_results, read_trials

SAMPLES = files.DATA / "experiments_v1"


@pytest.mark.parametrize("sample", ["ray_2.44", "ray_2.61"])
def test_it_reads_whole(sample, warned):
    experiment = SAMPLES / sample / "exp"
    assert list(read_results(experiment)["score"]) == [1, 2, 3, 4, 5, 6, 2, 4, 6]
    assert sorted(read_trials(experiment)["status"]) == ["finished", "interrupted"]
    trial = describe_trial(experiment, "00000_0")
    assert (trial["metric"], trial["mode"], len(trial["checkpoints"])) == ("score", "max", 1)
    assert trial["search_space"] == {"lr": {"kind": "grid", "values": [1, 2]}}
    assert warned() == []


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Ray has pickled code of Python 3.11.")
@pytest.mark.usefixtures("local_ray")
def test_it_is_restored(tmp_path, warned):
    sample = "ray_2.61" if Version(ray.__version__) >= Version("2.55") else "ray_2.44"
    experiment = shutil.copytree(SAMPLES / sample / "exp", tmp_path / "exp")
    (trial,) = experiment.glob("*_00001_*")
    before = logged_ids(trial)[0]
    tune.Tuner.restore(str(experiment), Counting).fit()
    assert [(ids[:3], len(ids)) for ids in logged_ids(trial)] == [(before, 7)] * 3
    assert list(read_results(experiment)["score"]) == [1, 2, 3, 4, 5, 6, 2, 4, 6, 8, 10, 12]
    assert [(row.status, list(row.tags)) for row in read_trials(experiment).itertuples()] == [("finished", ["a"])] * 2
    assert warned() == []
