import pytest
from support.answers import command, grid

from tune_loggers import Sweep, add_note, list_sweeps, read_trials, tf2_logger_creator_factory

pytestmark = pytest.mark.any_version


@pytest.fixture
def sweep(tmp_path):
    return grid(tmp_path / "exp", {0.1: [0.01], 0.2: [0.5], 0.3: [0.7]})


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_an_exclusion_is_a_caveat_with_its_reason_and_can_be_undone(sweep):
    before = contents(sweep)
    assert command("note", sweep / "0.1_0", "The test set leaked", "--exclude").returncode == 0
    answer = Sweep(sweep, "loss", "min")
    assert answer.best_config["lr"] == 0.2
    assert answer.caveats == ["A note excludes 1 trial (0.1_0): The test set leaked"]
    assert len(answer.leaderboard()) == len(answer.table(rows="lr")) == 2
    assert answer.trials()["excluded"].tolist() == [True, False, False]
    assert len(answer.results()) == 3
    assert "It is excluded" in command("show", sweep, "0.1_0").stdout
    add_note(sweep / "0.1_0", "A plain note decides nothing")
    assert Sweep(sweep, "loss", "min").best_config["lr"] == 0.2
    assert command("note", sweep / "0.1_0", "It had not", "--include").returncode == 0
    assert Sweep(sweep, "loss", "min").best_config["lr"] == 0.1
    assert contents(sweep).items() > before.items()


def test_a_sweeps_note_holds_for_its_trials_and_ls_shows_it_with_the_size(sweep):
    add_note(sweep, "Old tokenizer, key sk-" + "a1" * 20, tags=["v1"])
    add_note(sweep / "0.2_0", "", tags="kept")
    assert read_trials(sweep, where="tag=kept")[["trial", "tags", "note"]].to_numpy().tolist() == [
        ["0.2_0", ["v1", "kept"], "Old tokenizer, key ***"]
    ]
    assert not any(b"a1a1" in data for data in contents(sweep).values())
    (row,) = list_sweeps(sweep.parent).to_dict("records")
    assert (row["note"], row["bytes"]) == ("Old tokenizer, key ***", sum(map(len, contents(sweep).values())))
    assert " kB  Old tokenizer" in command("ls", sweep.parent).stdout
    add_note(sweep, "Wrong data", exclude=True)
    assert Sweep(sweep, "loss", "min").verdict.startswith("A note excludes all of these trials (Wrong data).")
    add_note(sweep / "0.1_0", "Its own fault", exclude=True)
    add_note(sweep, "Right after all", exclude=False)
    assert read_trials(sweep)["excluded"].tolist() == [True, False, False]


def test_bad_notes_get_a_message_and_write_nothing(sweep):
    before = contents(sweep.parent)
    for path, text, exclude, message in [
        (sweep.parent, "x", None, "is not the directory of a trial or a sweep"),
        (sweep / "0.1_0" / "result.json", "x", None, "is not the directory of a trial or a sweep"),
        (sweep, " ", True, "Give the reason"),
        (sweep, "", None, "is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            add_note(path, text, exclude=exclude)
    assert contents(sweep.parent) == before


def test_a_damaged_note_is_named(sweep, warned):
    add_note(sweep / "0.1_0", "x", exclude=True)
    next(sweep.rglob("note-*")).write_text("{")
    assert not read_trials(sweep)["excluded"].any()
    assert "any exclusion in it, is ignored" in warned()[0]


@pytest.mark.slow
def test_a_note_in_a_bucket_survives_the_run_that_is_still_being_uploaded(s3):
    bucket = s3.new_bucket()
    place = s3.uri(bucket)
    creator = tf2_logger_creator_factory("run", place, unique=False, origin=False)
    with creator({}) as logger:
        logger.on_result({"loss": 1.0})
        logger.flush()
        add_note(s3.uri(f"{bucket}/run"), "Slow node", exclude=True)
        logger.on_result({"loss": 0.5})
    assert read_trials(place)[["results", "note", "excluded"]].to_numpy().tolist() == [[2, "Slow node", True]]
    assert list_sweeps(place)["bytes"][0] > 500
