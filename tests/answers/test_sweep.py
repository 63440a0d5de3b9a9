"""`Sweep` reads once, shows its answer, and chains."""

import shutil

import pytest
from support.answers import grid, trial

from tune_loggers import Sweep

pytestmark = pytest.mark.any_version

CURVES = {0.1: [3.0, 3.1, 3.2], 0.2: [1.0, 1.1, 1.2], 0.3: [2.0, 2.1, 2.2]}


def test_the_files_are_read_once_and_only_when_asked(tmp_path):
    (root := tmp_path / "runs").mkdir()
    sweep = Sweep(root, "loss", "min")
    grid(root, CURVES)
    assert sweep.clear
    shutil.rmtree(root)
    assert (sweep.best_config, sweep.contenders, sweep.caveats) == ({"lr": 0.2, "seed": 0}, ["lr=0.2"], [])
    assert sweep.where("lr!=0.2").verdict.startswith("lr=0.3 is clearly ahead of lr=0.1")
    assert sweep.top(2).leaderboard()["trial"].tolist() == ["lr=0.2", "lr=0.3"]
    assert len(sweep.top(2).trials()) == 6


def test_its_repr_is_the_verdict_and_the_first_rows(tmp_path):
    for lr in range(1, 13):
        trial(tmp_path / f"t{lr}", [lr], {"lr": lr, "note": "<b>" if lr == 1 else "x"})
    sweep = Sweep(tmp_path, "loss", "min")
    assert " ".join(repr(sweep).split()).startswith(sweep.verdict)
    assert [line.split()[0] for line in repr(sweep).splitlines()[-11:]] == ["lr", *map(str, range(1, 11))]
    assert "<td>&lt;b&gt;</td>" in sweep._repr_html_()
    assert "<b>" not in sweep._repr_html_()
    assert "give --metric and --mode" in repr(Sweep(tmp_path))


@pytest.mark.slow
def test_answers_chain(tmp_path):
    legend = Sweep(grid(tmp_path, CURVES), "loss", "min").top(2).plot().axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["lr=0.2 (n=3)", "lr=0.3 (n=3)"]


@pytest.mark.parametrize("over", ["auto", None])
def test_a_name_from_any_table_is_accepted_for_a_trial(over, tmp_path):
    for lr, batch, seed in [(1, 8, 0), (1, 8, 1), (2, 16, 0), (2, 16, 1)]:
        trial(
            tmp_path / f"t_batch={batch},lr={lr},seed={seed}",
            [lr + seed / 10],
            {"lr": lr, "batch": batch, "seed": seed},
        )
    sweep = Sweep(tmp_path, "loss", "min", over=over)
    name = sweep.leaderboard()["trial"].iloc[-1]
    assert "," in name
    assert sweep.describe(name)["config"]["lr"] == 2
    assert set(sweep.lineage(name)["config/lr"]) == set(sweep.where(f"trial={name}").results()["config/lr"]) == {2}
