"""The callbacks driven by hand, with real trials, for what a Tuner cannot be made to do on cue."""

import gc
import os
import pickle
import shutil
import time
import weakref
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import ray
from pyarrow import fs
from ray import tune
from ray.tune import logger as stock
from ray.tune.callback import CallbackList
from support import files
from support.logs import iterations
from support.sweeps import logged_ids
from support.trials import end_experiment, local_copy, make_trial, report
from support.waiting import wait_for
from tensorboard.plugins.hparams import api_pb2

from tune_loggers import CSVLogger, CSVLoggerCallback, JsonLoggerCallback, logger_callbacks, read_results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def run(callbacks, trial, ids):
    for callback in callbacks:
        callback.on_trial_start(0, [trial], trial)
    for result in iterations(*ids):
        report(callbacks, trial, {**result, "id": result["training_iteration"]})


def end(callbacks, trial):
    for callback in callbacks:
        callback.on_trial_complete(0, [trial], trial)
    end_experiment(callbacks, [trial])


def wait_until_stored(trial, ids, folder=None):
    def is_stored():
        with suppress(OSError, KeyError, ValueError):
            (path,) = Path(trial.path).glob(folder) if folder else [trial.path]
            return logged_ids(path) == [ids] * 3

    wait_for(is_stored)


@pytest.fixture
def trial(tmp_path):
    """A trial with results 1 and 2 in storage, and nothing in staging."""
    trial = make_trial(tmp_path)
    run(callbacks := logger_callbacks(), trial, [1, 2])
    end(callbacks, trial)
    return trial


@pytest.mark.parametrize(("staging_is_gone", "ids"), [(True, [1, 2, 4]), (False, [1, 2, 3, 4])])
def test_a_directory_begun_by_rays_loggers_and_torn(staging_is_gone, ids, tmp_path):
    """The torn row is dropped, unless Tune's staging directory still has it whole."""
    trial = make_trial(tmp_path)
    rays = [stock.CSVLoggerCallback(), stock.JsonLoggerCallback(), stock.TBXLoggerCallback()]
    run(rays, trial, [1, 2, 3])
    end(rays, trial)
    shutil.copytree(trial.local_path, trial.path, dirs_exist_ok=True)  # as Tune does
    for name in ("result.json", "progress.csv"):
        path = Path(trial.path, name)
        path.write_bytes(path.read_bytes()[:-6])
    if staging_is_gone:
        shutil.rmtree(trial.local_path)
        os.mkdir(trial.local_path)
    ours = logger_callbacks(prefix="ray/tune")
    report(ours, trial, {"new": 1, "id": 4, "training_iteration": 4})
    end(ours, trial)
    assert [row["id"] for row in files.json_rows(trial.path)] == ids
    cells = [(row["id"], row["new"]) for row in files.csv_rows(trial.path)]
    assert cells == [(str(n), "1" if n == 4 else "") for n in ids]
    assert files.scalars(trial.path)["ray/tune/id"] == [(n, n) for n in (1, 2, 3, 4)]


def test_a_longer_log_in_tunes_staging_does_not_replace_other_rows_of_ours(trial):
    Path(trial.local_path, "result.json").write_text('{"id": 9, "training_iteration": 1}\n' * 20)
    run(callbacks := logger_callbacks(), trial, [3])
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3]] * 3


def test_the_callbacks_of_the_first_release_unpickle_and_continue(trial):
    callbacks = pickle.loads((files.DATA / "pickles_v1" / "callbacks.pkl").read_bytes())
    run(callbacks, trial, [3])
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3]] * 3


@pytest.mark.parametrize("sample", ["callbacks", "callbacks_in_use"])
def test_the_callbacks_of_release_3a27815_unpickle_and_continue(sample, trial):
    """Tune pickles them before it starts, and their state with each snapshot."""
    stored = pickle.loads((files.DATA / "pickles_v2" / f"{sample}.pkl").read_bytes())
    callbacks, states = stored if sample == "callbacks_in_use" else (stored, [])
    for callback, state in zip(callbacks, states, strict=False):
        callback.set_state(state)
    for callback in callbacks:
        callback.on_step_begin(0, [trial])
    run(callbacks, trial, [3])
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3]] * 3
    assert files.values(trial.path, "text")["tags"] == [(0, b"- a")]


@pytest.mark.any_version
def test_live_files_reach_a_disk_without_tune_and_lie_outside_its_sync(trial):
    run(callbacks := logger_callbacks(), trial, [3])
    wait_until_stored(trial, [1, 2, 3])
    assert not os.listdir(trial.local_path)
    end(callbacks, trial)
    assert not local_copy(trial).exists()


class Unreachable(fs.FSSpecHandler):
    """The local file system, whose reads fail while ``down``."""

    down = True
    error = OSError

    def __init__(self):
        from fsspec.implementations.local import LocalFileSystem

        super().__init__(LocalFileSystem())

    def open_input_stream(self, path):
        if self.down:
            raise self.error("storage is down")
        return super().open_input_stream(path)


@pytest.fixture
def outage(trial):
    handler = Unreachable()
    trial.storage.storage_filesystem = fs.PyFileSystem(handler)
    return handler


@pytest.mark.parametrize("while_it_runs", [True, False])
def test_results_follow_the_history_once_it_can_be_fetched(while_it_runs, trial, outage, warned):
    run(callbacks := logger_callbacks(upload_every=0.05), trial, [3, 4])
    assert logged_ids(local_copy(trial)) == [[3, 4]] * 3
    assert logged_ids(trial.path) == [[1, 2]] * 3
    outage.down = False
    if while_it_runs:
        wait_for(lambda: callbacks[0].on_step_end(0, [trial]) or len(files.json_rows(local_copy(trial))) == 4)
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3, 4]] * 3
    (warning,) = warned()
    assert "wait on this machine" in warning


def test_a_pause_and_a_new_config_follow_the_history_too(trial, outage):
    run(callbacks := logger_callbacks(), trial, [3])
    trial.status = "PAUSED"
    callbacks[0].on_step_end(0, [trial])
    trial.status, trial.config = "RUNNING", {"lr": 0.25}
    run(callbacks, trial, [4])
    outage.down = False
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3, 4]] * 3
    assert [entry["status"] for entry in files.record(trial.path, "ended")] == ["finished", "paused", "finished"]
    assert (len(files.record(trial.path, "resumed")), files.params(trial.path)) == (1, {"lr": 0.25})


def test_rows_that_a_kill_left_in_one_outage_outlast_a_restart_in_another(trial, outage, staging, tmp_path, warned):
    shutil.copytree(trial.path, tmp_path / "history")
    run(callbacks := logger_callbacks(), trial, [3])
    shutil.copytree(staging, tmp_path / "killed", ignore=shutil.ignore_patterns("user-*"))
    end(callbacks, trial)
    shutil.rmtree(trial.path)
    shutil.copytree(tmp_path / "history", trial.path)
    shutil.copytree(tmp_path / "killed", staging, dirs_exist_ok=True)
    run(callbacks := logger_callbacks(), trial, [4])
    outage.down = False
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 4]] * 3
    (aside,) = staging.iterdir()
    assert logged_ids(aside) == [[3, 4]] * 3
    assert str(aside) in warned()[-1]


@pytest.mark.parametrize("ending", ["trial", "experiment", "overflow"])
@pytest.mark.any_version
def test_a_fetch_that_never_works_loses_nothing(ending, trial, outage):
    ids = list(range(3, 10_004 if ending == "overflow" else 6))  # Up to 10,000 may wait.
    run(callbacks := logger_callbacks(upload_every=0.05), trial, ids)
    if ending == "overflow":
        callbacks[0].on_step_end(0, [trial])
        wait_until_stored(trial, ids, "continued_*")
    end(callbacks, trial) if ending == "trial" else end_experiment(callbacks, [trial])
    assert logged_ids(trial.path) == [[1, 2]] * 3
    (continued,) = Path(trial.path).glob("continued_*")
    assert logged_ids(continued) == [ids] * 3


@pytest.mark.parametrize("while_it_runs", [True, False])
def test_rows_that_only_tunes_staging_has_outlast_an_outage_at_the_restart(while_it_runs, tmp_path):
    trial, outage = make_trial(tmp_path), Unreachable()
    rays = [stock.CSVLoggerCallback(), stock.JsonLoggerCallback()]
    run(rays, trial, [1, 2])
    end(rays, trial)
    trial.storage.storage_filesystem = fs.PyFileSystem(outage)
    outage.get_file_info_selector = outage.open_input_stream
    run(ours := logger_callbacks(upload_every=0.05), trial, [3, 4])
    outage.down = False
    del outage.get_file_info_selector
    if while_it_runs:
        wait_for(lambda: ours[0].on_step_end(0, [trial]) or len(files.json_rows(local_copy(trial))) == 4)
    end(ours, trial)
    shutil.copytree(trial.local_path, trial.path, dirs_exist_ok=True)  # as Tune does
    assert [row["id"] for row in files.json_rows(trial.path)] == [1, 2, 3, 4]
    assert [row["id"] for row in files.csv_rows(trial.path)] == ["1", "2", "3", "4"]


def test_a_new_trial_that_runs_wholly_within_an_outage(tmp_path):
    trial, callbacks, outage = make_trial(tmp_path), logger_callbacks(), Unreachable()
    trial.storage.storage_filesystem = fs.PyFileSystem(outage)
    outage.get_file_info_selector = outage.open_input_stream
    run(callbacks, trial, [1, 2])
    for callback in callbacks:
        callback.on_trial_complete(0, [trial], trial)
    outage.down = False
    del outage.get_file_info_selector
    end_experiment(callbacks)
    assert logged_ids(trial.path) == [[1, 2]] * 3


@pytest.mark.parametrize("upload_is_quicker", [True, False])
@pytest.mark.any_version
def test_a_trial_that_fails_before_it_starts_is_stored_as_one_run(upload_is_quicker, tmp_path, warned):
    """Each callback opens and closes it in turn, while the one before may be at any point of its upload."""
    callbacks = CallbackList(ours := logger_callbacks())
    callbacks.setup()
    trials = [make_trial(tmp_path, {"n": n}) for n in range(1 if upload_is_quicker else 30)]
    for n, trial in enumerate(trials):
        for callback in ours:
            callback.on_trial_error(0, trials, trial)
            if upload_is_quicker:
                wait_for(lambda trial=trial: not local_copy(trial).exists())
            time.sleep(n / 3000)
    end_experiment(ours, trials)
    assert not warned()
    for n, trial in enumerate(trials):
        assert not list(Path(trial.path).glob("continued_*"))
        assert files.params(trial.path) == files.hparams(trial.path) == {"n": n}
        assert files.record(trial.path, "ended")[-1]["status"] == "failed"


def test_a_trial_that_fails_before_it_starts_outlasts_one_failed_request(tmp_path):
    trial, outage = make_trial(tmp_path), Unreachable()
    trial.storage.storage_filesystem, outage.down = fs.PyFileSystem(outage), False
    CallbackList(callbacks := logger_callbacks()).setup()
    callbacks[0].on_trial_error(0, [trial], trial)
    wait_for(lambda: not local_copy(trial).exists())

    def fail_once(path):
        del outage.open_input_stream
        raise OSError("storage is down")

    outage.open_input_stream = fail_once
    for callback in callbacks[1:]:
        callback.on_trial_error(0, [trial], trial)
    end_experiment(callbacks, [trial])
    assert not list(Path(trial.path).glob("continued_*"))
    assert files.params(trial.path) == {}


def test_a_pause_that_comes_steps_after_the_trials_last_result_is_recorded(tmp_path):
    """Synchronous PBT pauses a trial that is still saving, when another one reports."""
    trial, callbacks = make_trial(tmp_path), logger_callbacks()
    run(callbacks, trial, [1])
    for status in ("RUNNING", "RUNNING", "PAUSED", "PAUSED"):
        trial.status = status
        for callback in callbacks:
            callback.on_step_end(0, [trial])
    assert [entry["status"] for entry in files.record(local_copy(trial), "ended")] == ["paused"]
    end(callbacks, trial)


def test_a_subclass_of_a_callback_decides_what_its_own_file_gets(tmp_path):
    class Sparse(CSVLoggerCallback):
        def log_trial_result(self, iteration, trial, result):
            if result["id"] != 2:
                super().log_trial_result(iteration, trial, {"id": result["id"]})

    run(callbacks := [Sparse(), *logger_callbacks()[1:]], trial := make_trial(tmp_path), [1, 2, 3])
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3], [1, 3], [1, 2, 3]]


def test_a_replay_is_read_once_when_a_subclass_writes_its_own_file(tmp_path):
    class Passing(JsonLoggerCallback):
        def log_trial_result(self, iteration, trial, result):
            super().log_trial_result(iteration, trial, result)

    callbacks, trial = logger_callbacks(), make_trial(tmp_path)
    callbacks[1] = Passing()
    for ids in ([1, 2, 3], [2, 3, 4]):
        run(callbacks, trial, ids)
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3, 2, 3, 4]] * 3
    for name in ("result.json", "progress.csv", None):
        assert list(read_results(trial.path)["id"]) == [1, 2, 3, 4]
        if name:
            Path(trial.path, name).unlink()


@pytest.mark.parametrize("position", [0, 1])
def test_a_reused_or_edited_dict_is_never_mistaken_for_the_last(position, tmp_path):
    class Adding(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["nested"]["n"] == 3:
                result["added"] = 1

    trial, ours = make_trial(tmp_path), logger_callbacks()
    callbacks, result = CallbackList([*ours[:position], Adding(), *ours[position:]]), {"nested": {}}
    callbacks.setup()
    callbacks.on_trial_start(iteration=0, trials=[trial], trial=trial)
    for count in (1, 2, 3):
        result["nested"]["n"] = count
        callbacks.on_trial_result(iteration=0, trials=[trial], trial=trial, result=result)
    end(ours, trial)
    assert files.json_rows(trial.path) == [{"nested": {"n": 1}}, {"nested": {"n": 2}}, {"nested": {"n": 3}, "added": 1}]
    assert ("added" in files.csv_rows(trial.path)[0]) == (position == 0)
    assert list(read_results(trial.path)["added"].dropna()) == [1]


@pytest.mark.parametrize(("more", "rows"), [({}, [1, 2, 3]), ({"extra": 0}, [1, 1, 2, 3])])
def test_a_wrapper_that_gives_each_callback_its_own_dict(more, rows, tmp_path):
    run(callbacks := logger_callbacks(), trial := make_trial(tmp_path), [])
    for n in (1, 2, 3):
        for index, callback in enumerate(callbacks):
            callback.on_trial_result(0, [trial], trial, {"training_iteration": n, "id": n, **(more if index else {})})
    end(callbacks, trial)
    in_csv, in_json = (pd.read_csv(f"{trial.path}/progress.csv"), pd.read_json(f"{trial.path}/result.json", lines=True))
    assert (in_csv["id"].tolist(), in_json["id"].tolist()) == ([1, 2, 3], rows)


def test_the_callbacks_flatten_a_result_once_between_them(tmp_path):
    class Counted:
        def __float__(self):
            reads.append(self)
            return 0.5

    reads = []
    run(callbacks := logger_callbacks(), trial := make_trial(tmp_path), [1])
    report(callbacks, trial, {"id": 2, "training_iteration": 2, "x": Counted()})
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2]] * 3
    assert len(reads) == 1


def test_a_subclass_that_overrides_a_step_hook_costs_no_pause(tmp_path):
    class Deaf(CSVLoggerCallback):
        def on_step_end(self, iteration, trials, **info):
            calls.append(iteration)

    calls = []
    run(callbacks := [Deaf(), *logger_callbacks()[1:]], trial := make_trial(tmp_path), [1])
    trial.status = "PAUSED"
    for callback in callbacks:
        callback.on_step_end(7, [trial])
    assert calls == [7]
    assert [entry["status"] for entry in files.record(local_copy(trial), "ended")] == ["paused"]
    end(callbacks, trial)


@pytest.mark.any_version
def test_a_row_that_waits_for_a_slow_logger_is_stored_within_the_usual_period(tmp_path):
    class Slow(CSVLogger):
        def on_row(self, row):
            time.sleep(
                2.5 if row.step == 2 else 0
            )  # Uploads run meanwhile. Unless it is asked, the next is an hour away.
            super().on_row(row)

    run(callbacks := logger_callbacks(loggers=[Slow], upload_every=3600), trial := make_trial(tmp_path), [1, 2])
    wait_until_stored(trial, [1, 2])
    end(callbacks, trial)


def test_an_ended_trial_leaves_nothing_behind(tmp_path):
    trial, callbacks = make_trial(tmp_path), logger_callbacks()
    run(callbacks, trial, [1])
    end(callbacks, trial)
    reference = weakref.ref(trial)
    del trial

    def is_freed():  # The thread that made its last upload lets go a moment later.
        gc.collect()
        return reference() is None

    wait_for(is_freed)


@pytest.mark.any_version
def test_more_live_trials_than_descriptors_and_flat_memory(tmp_path):
    code = """
        import gc, os, resource, sys, threading, psutil, ray
        from support.trials import local_copy, make_trial, report
        from tune_loggers import logger_callbacks
        ray.init(address=sys.argv[2])
        trials, callbacks = [make_trial(sys.argv[1], {"n": n}) for n in range(150)], logger_callbacks(strict=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (140, 140))
        threads = threading.active_count()
        for count in range(115):
            if count == 15:
                gc.collect()
                memory = psutil.Process().memory_info().rss
            for trial in trials:
                report(callbacks, trial, {"training_iteration": count, "x": {"y": count / 3}, "note": str(count)})
        assert threading.active_count() <= threads + 32  # the uploads' pool
        assert psutil.Process().memory_info().rss - memory < 4 * 2**20
        print("\\n" + trials[-1].path)
    """
    staging = files.run_python(code, tmp_path, ray.get_runtime_context().gcs_address).stdout.splitlines()[-1]
    assert len(files.json_rows(staging)) == len(files.csv_rows(staging)) == len(files.scalars(staging)["x/y"]) == 115


@pytest.mark.any_version
def test_rows_wait_when_a_deleted_file_cannot_be_fetched(trial, outage):
    outage.down, outage.error = False, RuntimeError
    run(callbacks := logger_callbacks(upload_every=0.05), trial, [3])
    wait_for(lambda: len([*Path(trial.path).glob("*.at0*"), *files.event_files(trial.path)]) >= 5)
    shutil.rmtree(local_copy(trial))
    for number, outage.down in [(4, True), (5, False)]:
        report(callbacks, trial, {"id": number, "training_iteration": number})
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3, 4, 5]] * 3


@pytest.mark.parametrize("seconds_later", [0, 1, 2, 60])
@pytest.mark.parametrize("ids", [[], [3]])
def test_a_new_status_comes_before_stored_files_that_staging_lost(seconds_later, ids, tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    run(callbacks := logger_callbacks(), trial := make_trial(tmp_path), [1, 2])
    for callback in callbacks:
        callback.on_trial_error(0, [trial], trial)
    end_experiment(callbacks)
    run(callbacks, trial, [])
    shutil.rmtree(local_copy(trial))
    now += seconds_later
    run(callbacks, trial, ids)
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, *ids]] * 3
    assert files.hparams_records(trial.path, "session_end_info")[0].status == api_pb2.STATUS_SUCCESS


@pytest.mark.parametrize("ending", ["on_trial_error", "on_trial_complete"])
def test_a_trial_that_ends_before_any_starts_does_not_split_a_mixed_column(ending, tmp_path):
    trials, callbacks = [], logger_callbacks()
    for callback in callbacks:
        callback.on_step_begin(0, trials)
    trials += [make_trial(tmp_path, {"batch": batch}) for batch in (True, 32)]  # as Tune does, during the step
    for callback in callbacks:
        getattr(callback, ending)(0, trials, trials[0])
        callback.on_trial_start(0, trials, trials[1])
    end_experiment(callbacks)
    assert [files.hparams(trial.path) for trial in trials] == [{"batch": "True"}, {"batch": "32"}]


@pytest.mark.any_version
def test_params_that_changed_after_the_last_sync_are_stored(tmp_path):
    run(callbacks := logger_callbacks(), trial := make_trial(tmp_path, {"lr": 0.125}), [1])
    wait_until_stored(trial, [1])
    trial.config = {"lr": 0.25}
    run(callbacks, trial, [2])
    for callback in callbacks:
        callback.on_experiment_end([trial])
    assert files.params(trial.path) == pickle.loads(Path(trial.path, "params.pkl").read_bytes()) == {"lr": 0.25}


def test_a_second_set_of_callbacks_writes_nothing(tmp_path):
    run(callbacks := logger_callbacks(hparams=False) + logger_callbacks(), trial := make_trial(tmp_path), [1])
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1]] * 3
    assert len(files.event_files(trial.path)) == 1


@pytest.mark.any_version
def test_a_deleted_staging_directory_does_not_cost_the_stored_history(trial):
    run(callbacks := logger_callbacks(), trial, [3])
    wait_until_stored(trial, [1, 2, 3])
    shutil.rmtree(local_copy(trial).parents[1])
    report(callbacks, trial, {"id": 4, "training_iteration": 4})
    end(callbacks, trial)
    assert logged_ids(trial.path) == [[1, 2, 3, 4]] * 3
