"""A search and its confirmation as release 0dc3d9f stored them, with notes and samples. Never regenerate them."""

import pickle

from support import files

from tune_loggers import Sweep, list_sweeps

SAMPLE = files.DATA / "confirmed_v1"


def test_the_confirmation_keeps_its_verdict_and_samples(warned):
    sweep = Sweep(SAMPLE / "confirm")
    assert sweep.verdict.startswith("lr=0.2 is clearly ahead of lr=0.01")
    assert "The search had given it 0.00464109" in sweep.verdict
    assert len(sweep.system()) == 12
    assert not warned()


def test_the_notes_still_hold():
    assert Sweep(SAMPLE / "search").caveats == ["A note excludes 1 trial (39d54_00002): Its data was corrupt"]
    assert list(Sweep(SAMPLE, where="tag=final").trials()["sweep"]) == ["confirm"] * 6
    assert list_sweeps(SAMPLE).set_index("sweep")["note"]["confirm"] == "Fresh seeds"


def test_its_pickled_creator_and_callbacks_keep_their_options(tmp_path):
    creator, callbacks = pickle.loads((SAMPLE / "creator_and_callbacks.pkl").read_bytes())
    creator.local_dir = str(tmp_path / "own")
    (tmp_path / "own").mkdir()
    with creator({}) as logger:
        logger.on_result({"a": 1})
    assert "its highest a is 1" in Sweep(logger.logdir).verdict

    class Trial:
        local_path, config, checkpoint, init_local_path = str(tmp_path / "trial"), None, None, dict

    trial = Trial()
    for callback in callbacks:
        callback.on_trial_result(0, [trial], trial, {"a": 2})
    for callback in callbacks:
        callback.on_trial_complete(0, [trial], trial)
    assert files.json_rows(trial.local_path) == [{"a": 2}]
    assert list(Sweep(trial.local_path).trials()["tags"]) == [["a"]]
