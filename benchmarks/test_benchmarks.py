"""The benchmarks' own check that both sides wrote the same data. Their speed is never tested."""

import sys

import pytest
from support import files


@pytest.mark.timeout(1200)
def test_they_run():
    output = files.run([sys.executable, "-m", "benchmarks", "--quick"], cwd=files.ROOT, timeout=1100).stdout
    assert output.count("Per result,") == 5
    assert output.count("Beside the release,") == 11
    assert "Ten times the run costs" in output
    assert "10x the trials" in output
