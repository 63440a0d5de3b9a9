"""``tune-loggers board``"""

from __future__ import annotations

import os
import signal
from contextlib import suppress

import click

import tune_loggers
from tune_loggers.cli import options


@click.command("board")
@options.paths
@click.option("--port", default=6006, show_default=True, help="The first port to try.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def command(path: tuple[str, ...], port: int, host: str) -> None:
    """Serve each PATH with TensorBoard until Ctrl-C."""
    for given in path:
        if "://" not in given and not os.path.isdir(os.path.expanduser(given)):
            raise FileNotFoundError(f"{given} is not a directory.")
    server = tune_loggers.TensorBoardServer(path, port=port, host=host)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server:
        click.echo(f"TensorBoard is at {server.url} (Ctrl-C stops it)")
        server.wait()
