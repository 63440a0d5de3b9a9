"""Small sweeps, written by the real loggers, and the command that is asked about them."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

from support import cli
from tune_loggers import JsonLogger, UnifiedLogger, tf2_logger_creator_factory


class Trial:
    """A run. What only Tune knows, such as a checkpoint, is added to its record as docs/formats.md has it."""

    def __init__(self, directory, config, tags=()):
        self.directory, self.rows = directory, 0
        if tags:  # Only a creator takes tags, but it would change an awkward name.
            options = {"loggers": [JsonLogger], "unique": False, "tags": tags}
            self.logger = tf2_logger_creator_factory(directory.name, directory.parent, **options)(config)
        else:
            self.logger = UnifiedLogger(config, directory, loggers=[JsonLogger])

    def log(self, result):
        self.logger.on_result(result)
        self.rows += 1

    def record(self, kind, **fields):
        entry = {"entry": kind, "time": time.time(), "rows": {"result.json": self.rows}, **fields}
        with open(self.directory / "run.jsonl", "a") as record:
            record.write(json.dumps(entry) + "\n")

    def save(self, step):
        (self.directory / f"checkpoint_{step:06d}").mkdir()
        self.record("checkpoint", path=f"checkpoint_{step:06d}", step=step, iteration=step)

    def exploit(self, donor, step, config):
        """Go on from the checkpoint that ``donor`` saved at ``step``."""
        self.logger.update_config(config)
        checkpoint = f"../{donor}/checkpoint_{step:06d}"
        self.record(
            "restarted", cause="exploited", step=step + 1, iteration=step + 1, checkpoint=checkpoint, donor=donor
        )

    def close(self, error=None, **ending):
        with suppress(type(error) if error else ()), self.logger:
            if error:
                raise error
        *lines, last = (self.directory / "run.jsonl").read_bytes().splitlines(keepends=True)
        (self.directory / "run.jsonl").write_bytes(
            b"".join(lines) + json.dumps(json.loads(last) | ending).encode() + b"\n"
        )


def trial(directory, losses, config=None, *, error=None, saves=(), tags=(), done=True, stopped=False, **more):
    """Log a loss at each iteration, with a checkpoint after those in ``saves``. ``more`` are further curves."""
    run = Trial(directory, config or {}, tags)
    for step, loss in enumerate(losses, 1):
        result = {name: values[step - 1] for name, values in more.items() if values[step - 1] is not None}
        run.log({"training_iteration": step, "loss": loss, **result})
        if step in saves:
            run.save(step)
    if done and error:
        run.close(error)
    elif done:
        run.close(status="finished", **({"stopped": True} if stopped else {}))
    return run


def grid(root, curves, **options):
    """For each ``lr``, a trial for each seed. ``curves`` has each seed's losses, or one loss."""
    for lr, seeds in curves.items():
        for seed, losses in enumerate(seeds):
            trial(
                root / f"{lr}_{seed}",
                losses if isinstance(losses, list) else [losses],
                {"lr": lr, "seed": seed},
                **options,
            )
    return root


def rays_trial(directory, rows, config):
    """A trial as Ray's own logger leaves it, which is quicker to write where a test needs hundreds."""
    directory.mkdir(parents=True)
    lines = (json.dumps({"training_iteration": step, **row, "config": config}) for step, row in enumerate(rows, 1))
    (directory / "result.json").write_text("".join(line + "\n" for line in lines))


def command(*arguments, columns=None):
    with mock.patch.dict(os.environ, COLUMNS=str(columns)):
        if not columns:
            del os.environ["COLUMNS"]
        return cli.call(*arguments)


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


def random_parameters(random, count):
    return {
        "lr": (10 ** random.uniform(-5, -1, count)).tolist(),
        "optimizer": random.choice(["adam", "sgd", "rmsprop"], count).tolist(),
        "dropout": random.uniform(size=count).tolist(),
        "layers": random.integers(1, 5, count).tolist(),
        "bias": (random.uniform(size=count) < 0.5).tolist(),
    }
