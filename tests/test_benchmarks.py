"""The benchmarks' own check that both sides wrote the same data. Their speed is never tested."""

import sys

import pytest
from support import files

pytestmark = [pytest.mark.slow, pytest.mark.full]


def test_they_run():
    output = files.run([sys.executable, "-m", "benchmarks", "--quick"], cwd=files.ROOT).stdout
    assert output.count("Per result,") == 5
    assert "10x the trials" in output
