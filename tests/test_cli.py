import itertools
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest
from support import cli as in_process
from support import files
from support.logs import iterations, log

from tune_loggers import tf2_logger_creator_factory

COMMAND = [sys.executable, "-m", "tune_loggers"]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    log(tmp_path / "exp/a", iterations(1, 2, 3) + iterations(2, 3), {"seed": 0, "name": "[bold]\x1b[2J"})
    log(tmp_path / "exp/b", iterations(1, loss=0.5), {"seed": 1, "name": "x"})
    (tmp_path / "empty").mkdir()
    (tmp_path / "taken.csv").write_text("old")

    monkeypatch.chdir(tmp_path)

    def run(line, command=None):
        """In this process, unless a ``command`` is given to start another."""
        if command is None:
            return in_process.call(*line.split())
        return subprocess.run([*command, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


@pytest.mark.slow
def test_export_to_standard_output(cli):
    done = cli("export exp --include loss --exclude config/name", COMMAND)
    assert done.stdout == "trial,step,loss,config/seed\na,1,1,0\na,2,2,0\na,3,3,0\nb,1,0.5,1\n"
    assert done.stderr == "Left out 2 row(s) that a restore superseded; --all-rows keeps them.\n"


def test_export_flags(cli, tmp_path):
    done = cli("export exp/a exp/b -o taken.csv --force --all-rows --include loss --exclude config/* --decimal-comma")
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "taken.csv").read_text().splitlines()[-3:] == ["a;2;2", "a;3;3", "b;1;0,5"]


def test_summary_prints_users_text_as_text(cli):
    assert [line.split() for line in cli("summary exp --metric loss --mode min").stdout.splitlines()] == [
        ["trial", "best", "best_step", "last", "status", "config/name", "config/seed", "metric"],
        ["b", "0.5", "1", "0.5", "unknown", "x", "1", "loss"],
        ["a", "1", "1", "3", "unknown", "[bold]\\x1b[2J", "0", "loss"],
    ]


def test_plot(cli, tmp_path):
    assert cli("plot exp/b --metric loss --over seed -o out.svg").returncode == 0
    assert "<svg" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export nowhere", "nowhere does not exist"),
        ("export empty", "was found under empty"),
        ("export exp -o taken.csv", "--force"),
        ("export exp -o out.doc", ".xlsx"),
        ("export exp -o no/out.csv", "does not exist"),
        ("export exp --separator x", "separator"),
        ("export exp --metric loss", "--include"),
        ("summary exp/b --metric los --mode min", "Did you mean 'loss'"),
        ("summary exp/b --metric loss --mode min --over sead", "Did you mean 'seed'"),
        ("summary exp --metric loss", "--mode"),
        ("summary exp/b --metric loss --mode min --rank-by median", "last:5"),
        ("importance exp --metric loss --metric x --mode min", "one metric"),
        ("status exp/b --where lr", "KEY=VALUE"),
        ("lineage exp", "--metric and --mode"),
        ("plot exp --metric loss -o x.png --size big", "8x5"),
        ("board exp nowhere", "not a directory"),
    ],
)
def test_a_mistake_is_one_line(line, message, cli, tmp_path):
    done = cli(line)
    assert done.returncode != 0
    assert done.stdout == ""
    (error,) = done.stderr.splitlines()
    assert message in error
    assert (tmp_path / "taken.csv").read_text() == "old"


@pytest.mark.slow
def test_a_mistake_ends_the_process_with_an_error(cli):
    done = cli("export nowhere", COMMAND)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "error: nowhere does not exist.\n")


@pytest.mark.slow
def test_a_missing_extra_is_one_line(cli):
    without = files.python_command(
        "import runpy, sys; sys.modules['matplotlib'] = None; runpy.run_module('tune_loggers', run_name='__main__')"
    )
    (error,) = cli("plot exp --metric loss -o out.png", without).stderr.splitlines()
    assert "'plot' extra" in error


@pytest.mark.slow
def test_help_imports_nothing_heavy(cli):
    done = cli("export --help", [sys.executable, "-X", "importtime", "-m", "tune_loggers"])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--decimal-comma" in done.stdout
    assert "click" in imported
    assert not {"ray", "pandas", "numpy", "pyarrow"} & imported


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "bars"),
    [(["export", "exp", "-o", "out.csv"], [b"Reading", b"Writing"]), (["status", "exp"], [b"Reading"])],
)
def test_a_terminal_gets_a_progress_bar(arguments, bars, cli, tmp_path):
    ours, theirs = pty.openpty()
    command, shown = [*COMMAND, *arguments], b""
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert all(bar in shown for bar in bars)


@pytest.mark.slow
@pytest.mark.any_version
def test_a_closed_pipe_is_no_error(tmp_path):
    log(tmp_path, iterations(*range(1, 20_000)))
    with subprocess.Popen([*COMMAND, "export", tmp_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as export:
        export.stdout.readline()
        export.stdout.close()
        assert export.stderr.read() == b""


@pytest.mark.any_version
def test_each_help_ends_with_two_examples_that_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for sweep in ("exp", "baseline"):
        for number, (lr, env, seed) in enumerate(itertools.product((0.1, 0.2), "ab", (0, 1))):
            creator = tf2_logger_creator_factory(
                f"trial_{number:05d}", f"runs/{sweep}", unique=False, metric="loss", mode="min"
            )
            with creator({"lr": lr, "env": env, "seed": seed}) as logger:
                for result in iterations(1, 2, 3, acc=lr + seed / 100):
                    logger.on_result(result)
    names = re.findall(r"^  (\w+) ", in_process.call("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert len(names) == 16
    for name in names:
        *_, title, first, second = in_process.call(name, "--help").stdout.splitlines()
        assert title.strip() == "Examples:"
        for _, *words in map(shlex.split, (first, second)):
            never_ends = name == "board" or "--watch" in words
            done = in_process.call(*words, *["--help"] * never_ends)
            assert (words[0], done.returncode) == (name, 0), done.stderr
