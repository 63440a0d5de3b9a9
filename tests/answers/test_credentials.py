"""No file that is written holds a credential, and no output shows one, whoever wrote the logs."""

import argparse
import json
import pickle
import zipfile
from contextlib import suppress

import pytest
from support import files
from support.answers import command, rays_trial
from support.logs import ALL

from tune_loggers import SummaryWriter, Sweep, read_results, tf2_logger_creator_factory

KEY, PASSWORD = "9f8e7d6c5b4a3f2e1d0c", "correct7horse"


class Client:
    def __init__(self):
        self.api_key = "only-in-an-attribute"


def config(lr):
    return {
        "lr": lr,
        "pool_token": "cls" if lr == 1 else "mean",
        "wandb": {"api_key": KEY, "project": "demo"},
        "db": f"postgres://me:{PASSWORD}@host/data",
        "argv": ["--api-key", KEY],
    }


def write(root, **options):
    creator = tf2_logger_creator_factory("run", root, loggers=ALL, metric="loss", mode="min", origin=False, **options)
    for lr in (1, 2, 3):
        with suppress(ValueError), creator(config(lr)) as logger:
            logger.on_result({"training_iteration": 1, "loss": lr, "note": f"sent {KEY}", "config": config(lr)})
            if lr == 3:
                raise ValueError(f"Invalid key: dropout, and {PASSWORD} was refused")
    return root


def write_as_ray_does(root):
    for lr in (1, 2, 3):
        rays_trial(root / f"t{lr}", [{"loss": lr, "note": f"sent {KEY}"}], config(lr))
    (root / "t3" / "error.txt").write_text(f"Invalid key: dropout, and {PASSWORD} was refused")
    return root


def leaks(data):
    return [secret for secret in (KEY, PASSWORD, Client().api_key) if secret.encode() in data]


def test_no_file_holds_a_credential(tmp_path):
    assert {
        path.name: leaks(path.read_bytes()) for path in write(tmp_path).glob("*/*") if leaks(path.read_bytes())
    } == {}
    logdir = next(run for run in tmp_path.iterdir() if files.params(run)["lr"] == 1)
    masked = {"wandb": {"api_key": "***", "project": "demo"}, "db": "postgres://***@host/data"}
    expected = config(1) | masked | {"argv": ["--api-key", "***"]}
    assert files.params(logdir) == pickle.loads((logdir / "params.pkl").read_bytes()) == expected
    assert files.csv_rows(logdir)[0]["note"] == "sent ***"


def test_objects_that_hold_a_credential_are_not_pickled_and_the_config_is_not_changed(tmp_path):
    given = {"client": Client(), "args": argparse.Namespace(password=PASSWORD, lr=1), "shape": (1, 2), "kind": Client}
    with tf2_logger_creator_factory("run", tmp_path, unique=False, loggers=ALL)(given) as logger:
        logger.on_result({"loss": 1, "db": {"password": KEY}})
    assert logger.config is given
    assert (given["args"].password, given["client"].api_key) == (PASSWORD, "only-in-an-attribute")
    assert not [path.name for path in (tmp_path / "run").iterdir() if leaks(path.read_bytes())]
    loaded = pickle.loads((tmp_path / "run" / "params.pkl").read_bytes())
    assert (loaded["args"], loaded["shape"]) == ({"password": "***", "lr": 1}, (1, 2))
    assert loaded["kind"].__name__ == "Client"


@pytest.mark.parametrize("mask_secrets", [True, False])
def test_a_summary_writers_hparams(mask_secrets, tmp_path):
    with SummaryWriter(tmp_path, mask_secrets=mask_secrets) as writer:
        writer.add_hparams({"api_key": KEY}, {"loss": 1}, "h")
    assert files.hparams(tmp_path / "h") == {"api_key": "***" if mask_secrets else KEY}


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["result.json", "progress.csv", "events", "Ray's logs"])
def test_no_output_shows_a_credential_that_the_logs_hold(kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = (
        write_as_ray_does(tmp_path / "logs") if kept == "Ray's logs" else write(tmp_path / "logs", mask_secrets=False)
    )
    for name in {"result.json", "progress.csv", "events"} - {kept} if kept != "Ray's logs" else ():
        for path in logs.glob(f"*/{name}*"):
            path.unlink()
    goal, failed = ["--metric", "loss", "--mode", "min"], Sweep(logs).trials().dropna(subset="error")["trial"].iloc[0]
    lines = [["summary", *goal], ["status"], ["show", *goal], ["show", failed], ["suggest", *goal], ["metrics"]]
    lines += [[*line, "--json"] for line in lines]
    lines += [["export"], ["export", "-o", "out.xlsx"], ["report", *goal], ["plot", *goal, "-o", "out.svg"]]
    shown = ""
    for name, *arguments in lines:
        done = command(name, logs, *arguments)
        assert (done.returncode, leaks((done.stdout + done.stderr).encode())) == (0, []), name
        shown += done.stdout + done.stderr
    with zipfile.ZipFile("out.xlsx") as workbook:
        assert not leaks(b"".join(map(workbook.read, workbook.namelist())))
    assert not leaks((tmp_path / "report.html").read_bytes() + (tmp_path / "out.svg").read_bytes())
    assert "pool_token=cls" in shown
    assert "Invalid key: dropout, and *** was refused" in shown
    assert set(read_results(logs, mask_secrets=False)["config/wandb/api_key"]) == {KEY}
    assert KEY in command("show", logs, *goal, "--no-mask-secrets").stdout


def test_an_earlier_releases_diff_and_an_error_that_quotes_it(tmp_path):
    logs = write(tmp_path, mask_secrets=False)
    secret, edit = "n0t-in-the-config", "diff --git a/{0} b/{0}\n--- a/{0}\n+++ b/{0}\n@@ -1 +1 @@\n-\n+{1}\n"
    diff = edit.format("settings.py", f'PASSWORD = "{secret}"') + edit.format("model.py", "width = 2")
    failed = next(run for run in logs.iterdir() if files.params(run)["lr"] == 3)
    entry = {"entry": "described", "rows": {}, "origin": {"diff_id": "1", "diff": diff, "diff_in": failed.name}}
    record = (failed / "run.jsonl").read_text().replace(f"{PASSWORD} was", f"{secret} was")
    (failed / "run.jsonl").write_text(record + json.dumps(entry) + "\n")
    for name, *arguments in (["show", "--diff"], ["show"], ["status"]):
        assert secret not in command(name, failed, *arguments).stdout
    assert command("show", failed, "--diff").stdout == edit.format("model.py", "width = 2")


def test_a_masked_value_cannot_be_filtered_by(tmp_path):
    with pytest.raises(ValueError, match="--no-mask-secrets"):
        Sweep(write(tmp_path, mask_secrets=False), where=f"wandb/api_key={KEY}")
    assert len(Sweep(tmp_path, where=f"wandb/api_key={KEY}", mask_secrets=False).trials()) == 3


def test_a_run_that_was_stored_unmasked_goes_on_without_a_new_config(tmp_path):
    for mask_secrets, steps in [(False, [1, 2, 3]), (True, [2, 3])]:
        with tf2_logger_creator_factory("run", tmp_path, unique=False, mask_secrets=mask_secrets)(config(1)) as logger:
            for step in steps:
                logger.on_result({"training_iteration": step})
    assert list(read_results(tmp_path)["step"]) == [1, 2, 3]
    assert files.params(tmp_path / "run")["wandb"]["api_key"] == "***"


def test_well_known_credentials_in_the_text_of_a_result(tmp_path):
    from support.answers import rays_trial
    from support.logs import log

    from tune_loggers import Sweep

    result = {"loss": 1, "db": "postgres://bob:hunter2pass@host/db", "said": "sk-abcdefghijklmnopqrstuvwx1234 ok"}
    result["sample"] = "The task-specific password: swordfish"
    rays_trial(tmp_path / "rays", [result], {})
    written = b"".join(path.read_bytes() for path in log(tmp_path / "ours", [result]).iterdir()).decode("latin-1")
    sweep = Sweep(tmp_path, "loss", "min")
    for text in (written, sweep.results().to_csv(), sweep.report().html):
        assert ("hunter2" in text, "abcdefghij" in text, "password: swordfish" in text) == (False, False, True)
