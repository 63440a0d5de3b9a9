"""``where`` against the table that the report's search is tested with too."""

import re

import pytest
from support.conditions import FOUND, REFUSED, WARNED, make_sweep

from tune_loggers import Sweep

pytestmark = pytest.mark.any_version


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_sweep(tmp_path_factory.mktemp("conditions"))


def found(root, condition):
    return "".join(sorted(Sweep(root, "loss", "min", over=None, where=condition).leaderboard()["trial"]))


def test_the_trials_that_each_condition_finds(root, warned):
    assert {condition: found(root, condition) for condition in FOUND} == FOUND
    assert set(WARNED.values()) <= set(warned())


@pytest.mark.parametrize("condition", REFUSED)
def test_the_message_that_each_gets(root, condition):
    with pytest.raises(ValueError, match=re.escape(REFUSED[condition])):
        found(root, condition)
