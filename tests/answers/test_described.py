"""A sweep that describes itself: its goal and origin, and the commands that show them."""

import json
import math
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from support import files
from support.answers import command, trial

from tune_loggers import (
    compare_trials,
    describe_trial,
    export_results,
    list_sweeps,
    parameter_importance,
    plot_results,
    read_lineage,
    read_results,
    read_trials,
    report_results,
    summarize_results,
    tf2_logger_creator_factory,
)


def sweep(root, losses=(3, 1, 2), metric="loss", mode="min", **options):
    for number, loss in enumerate(losses):
        creator = tf2_logger_creator_factory(f"t{number}", root, unique=False, metric=metric, mode=mode, **options)
        with creator({"lr": number, "net": {"act": "relu"}}) as logger:
            logger.on_result({"training_iteration": 1, "loss": loss, "acc": loss / 10, "done": True})
    return root


def strict_json(done):
    return json.loads(done.stdout, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_everything_goes_by_the_recorded_goal(tmp_path):
    root = sweep(tmp_path / "exp", [3, 1, 2, math.nan])
    frame = summarize_results(root)
    assert (frame["trial"][0], frame.attrs["metric"], frame.attrs["mode"]) == ("t1", "loss", "min")
    assert read_trials(root)["best"].tolist()[:3] == [3, 1, 2]
    assert read_lineage(root)["trial"].tolist() == ["t1"]
    assert parameter_importance(root).attrs["metric"] == plot_results(root).axes[0].get_ylabel() == "loss"
    assert "lowest loss" in report_results(root).html
    assert set(read_results(root, where="diverged=true")["trial"]) == {"t3"}
    export_results(root, tmp_path / "out.xlsx")
    assert pd.read_excel(tmp_path / "out.xlsx")["trial"][0] == "t1"
    assert command("export", root).stdout.startswith("trial,step,training_iteration,loss")
    for name in ("summary", "status", "lineage", "show"):
        assert "Going by the recorded goal: --metric loss --mode min." in command(name, root).stderr


def test_an_argument_overrides_the_goal_and_no_mode_is_guessed(tmp_path):
    sweep(tmp_path)
    assert summarize_results(tmp_path, mode="max")["trial"][0] == "t0"
    assert summarize_results(tmp_path, ["loss", "acc"])["trial"][0] == "t1"
    with pytest.raises(ValueError, match=r"--mode max: .* 'acc'"):
        summarize_results(tmp_path, "acc")


def test_goals_that_differ_or_are_missing_list_the_choices(tmp_path):
    sweep(tmp_path / "both" / "a"), sweep(tmp_path / "both" / "b", metric="acc", mode="max")
    with pytest.raises(ValueError, match=r"--metric loss --mode min \(for a\); or --metric acc --mode max \(for b\)"):
        summarize_results(tmp_path / "both")
    assert summarize_results(tmp_path / "both", "acc")["best"][0] == 0.3
    assert "last" not in read_trials(tmp_path / "both")
    for ask in (summarize_results, plot_results):
        with pytest.raises(
            ValueError, match=r"no goal, so give --metric and --mode\. The metrics are (acc, loss|loss, acc)"
        ):
            ask(sweep(tmp_path / "none", metric=None, mode=None))


def test_check_judges_each_trial_by_its_own_goal(tmp_path):
    sweep(tmp_path / "all" / "a"), sweep(tmp_path / "all" / "b", [math.nan], metric="acc", mode="max")
    assert command("status", tmp_path / "all", "--check").stderr == "1 trial diverged: b/t0.\n"
    none = sweep(tmp_path / "none", [math.nan, 1], metric=None, mode=None)
    assert "divergence was not checked" in command("status", none, "--check").stderr
    assert "result was not compared" in command("diff", none, none).stdout
    assert "result/best" in command("diff", none, tmp_path / "all/a", "--metric", "loss", "--mode", "max").stdout


def test_under_pbt_the_config_is_the_one_that_won(tmp_path):
    run = trial(tmp_path, [9], {"net": {"lr": 9}}, done=False)
    run.exploit("donor", 1, {"net": {"lr": 2}})
    run.log({"training_iteration": 2, "loss": 1})
    run.close()
    assert describe_trial(tmp_path, metric="loss", mode="min")["config"] == {"net": {"lr": 2}}


def test_a_goal_that_is_not_logged_yet_does_not_stop_the_status(tmp_path):
    sweep(tmp_path / "exp", metric="eval/return", mode="max")
    assert command("status", tmp_path / "exp").stdout.startswith("3 trials: 3 finished")
    export_results(tmp_path / "exp", tmp_path / "out.xlsx")
    with pytest.raises(ValueError, match="No trial has the metric 'eval/return'"):
        summarize_results(tmp_path / "exp")


@pytest.mark.parametrize("wrong", [{"mode": "lowest"}, {"metric": ["a"]}, {"origin": "no"}])
def test_a_mistaken_goal(wrong, tmp_path):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        tf2_logger_creator_factory("a", tmp_path, **wrong)


TRAIN = """
import sys, time, numpy, tune_loggers
creator = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], metric="loss", mode="min", {options})
for lr in (1, 2):
    with creator({{"lr": lr}}) as logger:
        time.sleep({wait})
        logger.on_result({{"training_iteration": 1, "loss": lr, "done": True}})
"""


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "-b", "work")
        self.git("config", "diff.noprefix", "true")  # With this, a plain diff would not apply.
        self.commit({"model.py": b"width = 1\n", "notes.txt": b"caf\xe9\n"})

    def git(self, *arguments, data=None):
        line = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
        return subprocess.run(line, cwd=self.path, input=data, capture_output=True, check=True).stdout.decode().strip()

    def commit(self, contents):
        for name, data in contents.items():
            (self.path / name).write_bytes(data)
        self.git("add", *contents)
        self.git("commit", "-m", "Change")
        return self.git("rev-parse", "HEAD")

    def train(self, logs, *arguments, options="", wait=0.5, **environment):
        """The wait lets git answer on a busy machine."""
        (self.path / "train.py").write_text(TRAIN.format(options=options, wait=wait))
        files.run([sys.executable, "train.py", logs, *arguments], cwd=self.path, env={**os.environ, **environment})
        return logs

    def apply(self, logs):
        self.git("checkout", ".")
        self.git("clean", "-f", "train.py")
        self.git("apply", data=subprocess.check_output([sys.executable, "-m", "tune_loggers", "show", logs, "--diff"]))


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "code")


def stored(logs):
    return b"".join(path.read_bytes() for path in logs.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.any_version
def test_the_origin(repository, tmp_path):
    changes = {"model.py": b"width = 777  # changed\n", "notes.txt": b"caf\xe9 cr\xe8me\r\n"}
    for name, data in (changes | {"untracked.txt": b"hidden-1"}).items():
        (repository.path / name).write_bytes(data)
    secrets = [
        "--api-key",
        "hidden-2",
        "--db=postgres://me:hidden-3@host/x",
        '{"password": "hidden-4"}',
        "max_tokens=5",
    ]
    logs = repository.train(tmp_path / "logs", *secrets, MY_SETTING="hidden-5")
    repository.train(logs)  # Another process finds that the sweep has the diff already.
    assert (b"hidden-" in stored(logs), stored(logs).count(b"# changed"), len(os.listdir(logs))) == (False, 1, 4)
    origins = [describe_trial(logs, name)["origin"] for name in read_trials(logs).sort_values("updated")["trial"]]
    assert origins[1] == origins[0] | {"command": origins[1]["command"]}
    assert origins[3]["diff"] == origins[0]["diff"]
    origin = origins[0]
    assert origin["command"][1:] == [
        *[
            "train.py",
            str(logs),
            "--api-key",
            "***",
            "--db=postgres://***@host/x",
            '{"password": "***"}',
            "max_tokens=5",
        ]
    ]
    assert (origin["commit"], origin["branch"]) == (repository.git("rev-parse", "HEAD"), "work")
    assert (origin["directory"], origin["host"]) == (str(repository.path), os.uname().nodename)
    assert sys.version.startswith(origin["python"])
    assert origin["packages"]["numpy"] == sys.modules["numpy"].__version__
    assert "pandas" not in origin["packages"]
    repository.apply(logs)
    assert {name: (repository.path / name).read_bytes() for name in changes} == changes


REPORTS_ITSELF = """
import json, os, sys, time
import model, package, tune_loggers
start = os.getcwd()
os.chdir("/")
creator = tune_loggers.tf2_logger_creator_factory("run", os.environ["LOGS"], metric="loss", mode="min")
with creator({"rank": os.environ.get("RANK")}) as logger:
    time.sleep(0.5)
    logger.on_result({"loss": 1, "width": model.width, "depth": package.depth, "start": start, "given": sys.argv[1]})
"""


@pytest.mark.slow
@pytest.mark.any_version
@pytest.mark.parametrize(
    "launch",
    [
        "../scripts/main.py",
        "{code}/scripts/main.py",
        pytest.param(
            "-m torch.distributed.run --nproc-per-node=2 ../scripts/main.py",
            marks=pytest.mark.full,
        ),
    ],
)
def test_the_commands_to_run_it_again_work_and_leave_the_users_tree_alone(launch, repository, tmp_path):
    code, argument = repository.path, "two\nlines, 'quoted' $HOME"
    for folder in ("scripts", "empty", "src/package"):
        (code / folder).mkdir(parents=True)
    repository.commit({"scripts/model.py": b"width = 1\n", "src/package/__init__.py": b"depth = 1\n"})
    (code / "scripts/model.py").write_text("width = 2\n")
    (code / "scripts/main.py").write_text(REPORTS_ITSELF)
    line = [sys.executable, *launch.format(code=code).split(), argument]
    environment = {**os.environ, "PYTHONPATH": f"{code}/src:{os.environ['PYTHONPATH']}", "TMPDIR": str(tmp_path)}
    # torchrun's processes meet through a file, since its usual server would listen on every interface.
    environment |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_CONF": "store_type=file", "PET_LOCAL_ADDR": "127.0.0.1"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def logging_to(name):
        return environment | {"LOGS": str(tmp_path / name), "PET_RDZV_ENDPOINT": str(tmp_path / f"{name}.meeting")}

    files.run(line, cwd=code / "empty", env=logging_to("first"))
    later = {"scripts/model.py": "width = 3\n", "src/package/__init__.py": "depth = 3\n", "scripts/main.py": "exit(1)"}
    for name, text in later.items():
        (code / name).write_text(text)
    shown = command("show", next((tmp_path / "first").iterdir())).stdout.partition("To run it again\n")[2]
    program = f'tune-loggers() {{ {sys.executable} -m tune_loggers "$@"; }}\n{shown}'
    files.run(["bash", "-c", program], cwd="/", env=logging_to("again"))
    rows = read_results(tmp_path / "again").to_dict("records")
    assert [(row["width"], row["depth"], row["given"]) for row in rows] == [(2, 1, argument)] * (
        1 + ("torch" in launch)
    )
    assert rows[0]["start"].endswith("/empty")
    assert list(summarize_results(tmp_path / "again")["best"]) == [1]  # Two ranks are one trial.
    assert not rows[0]["start"].startswith(str(code))
    assert {name: (code / name).read_text() for name in later} == later


@pytest.mark.slow
@pytest.mark.any_version
def test_what_running_it_again_cannot_restore_is_named(repository, tmp_path):
    inner = Repository(tmp_path / "inner")
    repository.git("-c", "protocol.file.allow=always", "submodule", "add", str(inner.path), "vendor")
    repository.git("commit", "-m", "Add")
    (repository.path / "vendor" / "model.py").write_text("width = 9\n")
    (repository.path / "settings.yaml").write_text("a: 1\n")
    logs = repository.train(tmp_path / "logs", "--config=settings.yaml", "--api-key", "hidden")
    lacks = command("show", logs).stdout.partition("cannot restore")[2]
    expected = ["vendor, because it is a submodule", "settings.yaml, because git does not", "submodule update", "***"]
    assert [text for text in expected if text not in lacks] == []
    assert "Subproject" not in describe_trial(logs)["origin"]["diff"]


@pytest.mark.slow
@pytest.mark.any_version
def test_a_long_diff_is_cut_and_still_applies(repository, tmp_path):
    repository.commit({"big.txt": b"0\n"})
    (repository.path / "big.txt").write_text("a long line\n" * 100_000)
    (repository.path / "model.py").write_text("width = 2\n")
    origin = describe_trial(logs := repository.train(tmp_path / "logs"))["origin"]
    assert origin["left_out"] == {"big.txt": "the diff is limited to 1 MB"}
    repository.apply(logs)
    assert (repository.path / "model.py").read_text() == "width = 2\n"


@pytest.mark.slow
@pytest.mark.any_version
def test_a_changed_file_with_a_credential_is_left_out_and_named(repository, tmp_path):
    repository.commit({"settings.py": b"\n"})
    (repository.path / "settings.py").write_text('API_KEY = "c0ffee-9f8e7d6c5b4a3f2e1d0c"\n')
    (repository.path / "model.py").write_text("width = 2\n")
    logs = repository.train(tmp_path / "logs")
    assert b"9f8e7d6c" not in stored(logs)
    assert "left out: settings.py (its changes show a credential)" in command("show", logs).stdout
    repository.apply(logs)
    assert (repository.path / "model.py").read_text() == "width = 2\n"


@pytest.mark.slow
@pytest.mark.any_version
@pytest.mark.parametrize("clean_filter", ["cat", "sleep 3; cat"])
def test_the_repository_is_never_written_to(clean_filter, repository, tmp_path):
    repository.commit({".gitattributes": b"model.py filter=slow\n", "HEAD": b"a file of that name\n"})
    repository.git("config", "filter.slow.clean", clean_filter)
    os.utime(repository.path / "model.py", (0, 0))  # git would refresh its index for this.

    def contents():
        return {path: path.read_bytes() for path in (repository.path / ".git").rglob("*") if path.is_file()}

    before = contents()
    origin = describe_trial(repository.train(tmp_path / "logs", wait=0.2))["origin"]
    assert contents() == before
    assert origin["commit"] == repository.git("rev-parse", "HEAD", "--").split()[0]
    assert "model.py" not in origin["diff"] if clean_filter == "cat" else "had not answered" in origin["no_diff"]


@pytest.mark.slow
@pytest.mark.any_version
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "No such file or directory: 'git'"),
        ("echo 'fatal: detected dubious ownership' >&2; exit 128", "git said: fatal: detected dubious ownership"),
        ("exec /bin/sleep 100", "git had not answered"),
    ],
)
def test_trouble_with_git_costs_only_its_fields(script, reason, repository, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    if script:
        (programs / "git").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\n{script}\n")
        (programs / "git").chmod(0o755)
    origin = describe_trial(repository.train(tmp_path / "logs", PATH=str(programs)))["origin"]
    assert [name for name, value in origin.items() if value is None] == [
        "commit",
        "branch",
        "diff",
        "no_diff",
        "left_out",
    ]
    assert reason in origin["no_commit"]
    if script:
        state = subprocess.run(
            ["ps", "-o", "stat=", (tmp_path / "pid").read_text().strip()], capture_output=True, check=False
        )
        assert state.stdout.strip()[:1] in (b"", b"Z")


@pytest.mark.slow
@pytest.mark.any_version
def test_a_slow_git_is_recorded_when_it_has_answered(repository, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    (programs / "git").write_text(f'#!/bin/sh\nsleep 0.2\nPATH="{os.environ["PATH"]}" exec git "$@"\n')
    (programs / "git").chmod(0o755)
    logs = repository.train(tmp_path / "logs", wait=1.5, PATH=f"{programs}:{os.environ['PATH']}")
    described = describe_trial(logs)
    assert (described["origin"]["commit"], described["earlier_origins"]) == (repository.git("rev-parse", "HEAD"), [])


def test_without_the_origin(tmp_path):
    assert set(describe_trial(sweep(tmp_path, origin=False))["origin"].values()) == {None}
    assert os.getcwd().encode() not in stored(tmp_path).replace(str(tmp_path).encode(), b"")


@pytest.mark.slow
@pytest.mark.any_version
def test_other_code_is_recorded_listed_and_compared(repository, tmp_path):
    first, old = repository.git("rev-parse", "HEAD"), repository.train(tmp_path / "all" / "old", options="unique=False")
    second, new = repository.commit({"model.py": b"width = 2\n"}), repository.train(tmp_path / "all" / "new")
    frame = list_sweeps(tmp_path / "all")
    assert frame.drop(columns=["started", "updated", "bytes", "note"]).to_numpy().tolist() == [
        ["new", 2, 0, 0, "loss", "min", 1, second],
        ["old", 1, 0, 0, "loss", "min", 1, first],
    ]
    assert command("ls", tmp_path / "all").stdout.splitlines()[1].split()[-3] == second[:7]
    differences = compare_trials(old, new).set_index("key")
    assert list(differences.index) == [
        "config/lr",
        "origin/command",
        "origin/commit",
        "origin/diff",
        "result/trials",
        "result/last/loss",
    ]
    assert differences.loc["origin/commit"].tolist() == [first, second]
    described = describe_trial(repository.train(old, options="unique=False"))
    assert [origin["commit"] for origin in [*described["earlier_origins"], described["origin"]]] == [first, second]
    assert command("diff", new, new).stdout == "Nothing differs.\n"


def test_all_of_one_trial(tmp_path):
    error = ValueError("first line\n" + "x" * 3000 + "\nlast line \x1b[2J")
    trial(tmp_path / "bad", [], {"net": {"sizes": [1, 2]}}, error=error)
    trial(tmp_path / "good", [3, 1, 2], {"net": {"sizes": [3]}}, saves=[1, 2])
    (tmp_path / "good" / "checkpoint_000001").rmdir()
    bad, good = describe_trial(tmp_path, "bad"), describe_trial(tmp_path, metric="loss", mode="min")
    assert bad["error"].startswith("Traceback")
    assert bad["error"].endswith(str(error))
    assert (bad["status"], bad["config"], bad["search_space"]) == ("failed", {"net": {"sizes": [1, 2]}}, None)
    assert good["checkpoints"] == [{"path": str(tmp_path / "good" / "checkpoint_000002"), "step": 2, "value": 1}]
    assert "  last line \\x1b[2J\n" in command("show", tmp_path, "bad").stdout
    assert "Name one of good, bad" in command("show", tmp_path).stderr


def test_older_sweeps_tell_what_they_can():
    sweeps = files.ROOT / "tests/data/sweeps_v1"
    assert sorted(list_sweeps(sweeps)["sweep"]) == ["pbt", "retry"]
    name = read_trials(sweeps / "retry")["trial"][0]
    described = describe_trial(sweeps / "retry", name)
    assert described["config"]
    assert described["origin"]["commit"] is None
    assert compare_trials(sweeps / "pbt", sweeps / "retry")["key"].str.startswith("config/").any()


@pytest.mark.slow
@pytest.mark.any_version
def test_on_a_bucket(s3):
    root = f"{s3.new_bucket()}/all"
    for name, losses in {"a": [2, 1], "b": [5]}.items():
        sweep(s3.uri(f"{root}/{name}"), losses)
    assert list_sweeps(s3.uri(root))[["sweep", "best"]].to_numpy().tolist() == [["b", 5], ["a", 1]]
    assert describe_trial(f"{root}/a", filesystem=s3.filesystem)["trial"] == "t1"
    assert compare_trials(s3.uri(f"{root}/a"), s3.uri(f"{root}/b")).set_index("key").loc["result/best"].tolist() == [
        1,
        5,
    ]


@pytest.mark.parametrize("name", ["status", "metrics", "summary", "importance", "lineage", "ls", "show", "diff"])
def test_json_is_strict_and_alone_on_standard_output(name, tmp_path):
    sweep(tmp_path, [1, math.nan, math.inf, 2])
    done = command(name, *([tmp_path / "t0", tmp_path / "t1"] if name == "diff" else [tmp_path]), "--json")
    answer = strict_json(done)
    assert answer["trial"] == "t0" if name == "show" else answer["rows"]
    if name == "summary":
        expected = summarize_results(tmp_path).attrs
        assert ({key: answer[key] for key in expected}, answer["rows"][2]["last"]) == (expected, None)


def live(directory, ages):
    """A running trial whose results came so many seconds ago."""
    stamps = [time.time() - age for age in ages]
    return trial(directory, [1] * len(ages), done=False, timestamp=stamps, trial_id=["x"] * len(ages))


def test_check_raises_the_alarm(tmp_path):
    runs = [live(tmp_path / "slow", [7200, 3600, 1800]), live(tmp_path / "stuck", [1802, 1801, 1800])]
    trial(tmp_path / "fine", [1]), trial(tmp_path / "nan", [1, math.nan]), trial(tmp_path / "bad", [1], error=OSError())

    def check(name, *flags):
        done = command("status", tmp_path / name, "--check", "--metric", "loss", *flags)
        return done.returncode, done.stderr.strip()

    assert check("") == (3, "1 trial failed: bad. 1 trial diverged: nan. 1 trial stalled: stuck.")
    assert check("fine") == check("slow") == check("stuck", "--stalled", "1h") == (0, "")
    assert check("slow", "--stalled", "10m") == (3, "1 trial stalled: slow.")
    assert check("slow", "--stalled", "10")[0] == 2
    rows = strict_json(command("status", tmp_path, "--json"))["rows"]
    assert [row["trial"] for row in rows if row["stalled"]] == ["stuck"]
    for run in runs:
        run.close()


@pytest.mark.slow
@pytest.mark.any_version
def test_a_run_whose_process_is_dead_is_not_running(tmp_path):
    code = """
        import sys, time, tune_loggers
        logger = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1])({})
        logger.on_result({"loss": 1})
        print(flush=True)
        time.sleep(100)
    """
    with subprocess.Popen(files.python_command(code, tmp_path), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert read_trials(tmp_path)["status"].tolist() == ["running"]
        process.send_signal(signal.SIGTERM)
    assert read_trials(tmp_path)["status"].tolist() == ["interrupted"]
    assert command("status", tmp_path, "--check").returncode == 3


@pytest.mark.parametrize(("age", "status"), [(3600, "running"), (2 * 86400, "unknown")])
def test_a_run_on_another_machine_is_running_until_it_has_long_been_silent(age, status, tmp_path):
    run = live(tmp_path, [age + 1, age])
    entries = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    run.close()
    entries[1]["writer"] |= {"started": "another.1", "namespace": "another.2"}
    (tmp_path / "run.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert read_trials(tmp_path)["status"].tolist() == [status]
