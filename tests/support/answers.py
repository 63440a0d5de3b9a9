"""Small sweeps, written by the real loggers, and the command that is asked about them."""

import os
import subprocess
import sys
from contextlib import suppress

from tune_loggers import JsonLogger, Run
from tune_loggers.core.options import Options
from tune_loggers.core.problems import Problems
from tune_loggers.storage.directory import Directory


def trial(directory, losses, config=None, *, error=None, saves=(), tags=(), done=True, **more):
    """Log a loss at each iteration, with a checkpoint after those in ``saves``. ``more`` are further curves."""
    directory.mkdir(parents=True, exist_ok=True)
    run = Run(Directory(str(directory), Problems()), config or {}, tags=tags)
    loggers = run.start([JsonLogger], Options({}))
    run.open()
    run.receive = run.receiver(loggers)  # A test may go on with a run that is not done.
    for step, loss in enumerate(losses, 1):
        result = {name: values[step - 1] for name, values in more.items() if values[step - 1] is not None}
        run.receive({"training_iteration": step, "loss": loss, **result})
        if step in saves:
            (checkpoint := directory / f"checkpoint_{step:06d}").mkdir()
            run.saved(str(checkpoint))
    if done:
        run.end_with(error) if error else run.set_status("finished")
        run.close(loggers)
    return run


def command(*arguments, columns=None):
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    environment |= {"COLUMNS": str(columns)} if columns else {}
    line = [sys.executable, "-m", "tune_loggers", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, env=environment)


def on_terminal(*arguments, until=None):
    """What the command shows on a terminal of 100 by 20. ``until`` gets that so far, and may ask for a Ctrl-C."""
    import pty
    import signal

    ours, theirs = pty.openpty()
    line, shown = [sys.executable, "-m", "tune_loggers", *map(str, arguments)], b""
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "20"}
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
                if until and until(shown.decode(errors="replace")):
                    until = None
                    process.send_signal(signal.SIGINT)
    assert process.returncode == 0, shown
    return shown.decode()
