import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import files
from support.board import fetch
from support.logs import iterations, log
from support.waiting import wait_for

from tune_loggers import TensorBoardServer, tf2_logger_creator_factory

pytestmark = pytest.mark.slow


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


@pytest.mark.usefixtures("no_frameworks")
@pytest.mark.any_version
def test_servers_side_by_side_from_the_first_free_port(tmp_path):
    log(tmp_path / "-a b;$(c)" / "first", iterations(1))
    log(tmp_path / "two" / "second", iterations(1))
    before = set(psutil.Process().children(recursive=True))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            TensorBoardServer(tmp_path / "-a b;$(c)", port=port) as one,
            TensorBoardServer(tmp_path / "two", port=port) as two,
        ):
            assert port < one.port < two.port
            assert one.url == f"http://127.0.0.1:{one.port}/"
            assert wait_for(lambda: fetch(one.port, "runs")) == ["first"]
            assert wait_for(lambda: fetch(two.port, "runs")) == ["second"]
            started = set(psutil.Process().children(recursive=True)) - before
            assert any("--reload_multifile=true" in process.cmdline() for process in started)
            listening = [c.laddr.ip for process in started for c in process.net_connections() if c.status == "LISTEN"]
            assert set(listening) <= {"127.0.0.1", "::1"}
    assert gone(started)


@pytest.mark.usefixtures("no_frameworks")
def test_several_paths_are_shown_side_by_side(tmp_path):
    paths = [tmp_path / "old" / "a,b", tmp_path / "new" / "a,b"]
    for path in paths:
        log(path / "trial", iterations(1))
    with TensorBoardServer(paths, port=0) as server:
        wait_for(lambda: sorted(fetch(server.port, "runs")) == ["new-a-b/trial", "old-a-b/trial"])
        links = fetch(server.port, "environment")["data_location"]
    assert not Path(links).exists()
    assert all((path / "trial" / "result.json").exists() for path in paths)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Starts a server whose TensorBoard is this code, and returns the error that it ends in."""

    def start(code, logdir=tmp_path):
        (tmp_path / "tensorboard.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        with pytest.raises(RuntimeError, match="did not start") as raised:
            TensorBoardServer(logdir, port=0).start()
        return str(raised.value)

    return start


def test_an_old_tensorboard_without_pkg_resources_says_what_to_install(stand_in):
    assert "pip install 'tensorboard>=2.21'" in stand_in(
        "raise ModuleNotFoundError(\"No module named 'pkg_resources'\")"
    )


def test_tensorboard_has_no_pipe_to_wait_on(stand_in):
    assert (
        stand_in("import os; raise SystemExit(str(os.path.samestat(os.fstat(0), os.stat(os.devnull))))")[-4:] == "True"
    )


def test_uris_are_not_followed_in_pieces_and_keep_their_secrets(stand_in):
    said = stand_in("import sys; raise SystemExit(' '.join(sys.argv))", ["s3://key:hush@b/old", "s3://b/new"])
    assert "--logdir_spec=old:s3://b/old,new:s3://b/new" in said
    assert "reload_multifile" not in said


@pytest.mark.usefixtures("no_frameworks")
@pytest.mark.any_version
def test_modules_in_the_working_directory_are_not_imported(tmp_path, monkeypatch):
    (tmp_path / "tensorboard.py").write_text("raise SystemExit('a script of the same name')")
    monkeypatch.chdir(tmp_path)
    with TensorBoardServer(tmp_path, port=0) as server:
        assert fetch(server.port, "environment")["data_location"] == str(tmp_path)


def test_a_failed_start_reports_tensorboards_error(stand_in):
    assert stand_in("raise SystemExit('this TensorBoard is broken')").endswith(
        "did not start: this TensorBoard is broken"
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.usefixtures("no_frameworks")
@pytest.mark.any_version
def test_the_command_leaves_no_process(signal_number, tmp_path):
    command = [sys.executable, "-m", "tune_loggers", "board", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as board:
        port = int(board.stdout.readline().split(":")[2].split("/")[0])
        assert fetch(port, "environment")["data_location"] == str(tmp_path)
        started = psutil.Process(board.pid).children(recursive=True)
        board.send_signal(signal_number)
    assert started
    wait_for(lambda: gone(started))


@pytest.mark.usefixtures("no_frameworks")
@pytest.mark.any_version
def test_the_interpreters_exit_stops_it(tmp_path):
    code = """
        import psutil, sys, tune_loggers
        tune_loggers.TensorBoardServer(sys.argv[1], port=0).start()
        print(psutil.Process().children()[0].pid)
    """
    assert not psutil.pid_exists(int(files.run_python(code, tmp_path).stdout))


@pytest.mark.any_version
def test_a_creator_with_a_server(tmp_path):
    """This TensorBoard finds TensorFlow, where that is installed."""
    creator = tf2_logger_creator_factory("a", tmp_path, start_server=True, tags=["baseline"])
    with creator.server as server:
        assert tf2_logger_creator_factory("b", tmp_path, start_server=True).server is server
        run = Path(pickle.loads(pickle.dumps(creator))({}).logdir).name
        wait_for(lambda: run in fetch(server.port, "plugin/text/tags"))
        assert "<li>baseline</li>" in fetch(server.port, "plugin/text/text", run=run, tag="tags")[0]["text"]


@pytest.mark.full
@pytest.mark.usefixtures("no_frameworks")
def test_it_shows_inline_in_jupyter(tmp_path):
    from jupyter_client.manager import run_kernel

    messages = []
    code = f"import tune_loggers; tune_loggers.TensorBoardServer({str(tmp_path)!r}, port=0).start().stop()"
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=200)
    assert reply["content"]["status"] == "ok"
    assert any("<iframe" in message["content"].get("data", {}).get("text/html", "") for message in messages)
