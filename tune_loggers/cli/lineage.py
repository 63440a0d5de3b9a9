"""``tune-loggers lineage``"""

from __future__ import annotations

from typing import Any

import click

from tune_loggers.cli import options


@click.command("lineage")
@click.argument("path")
@click.argument("trial", required=False)
@options.one_metric("The metric that decides the winner, and is shown.")
@options.mode()
@options.rank_by
@options.output("Write every result to a .csv, .tsv, .xlsx or .parquet file. Default: print the schedule.")
@options.where
@options.step_key
@options.strict
@options.force
def command(output: str | None, force: bool, **arguments: Any) -> None:
    """Show what really led to a TRIAL's weights under PBT.

    TRIAL is a name, an id, or a part of a name. The default is the winner by --metric and --mode.
    """
    from tune_loggers.analysis.lineage import joined
    from tune_loggers.outputs.destination import Output
    from tune_loggers.outputs.lineage import trace
    from tune_loggers.outputs.screens import lineage_lines
    from tune_loggers.outputs.terminal import terminal_width
    from tune_loggers.reading.selection import Selection

    target = None if output is None else Output(output, None, False, force)
    legs, trials = trace(selection=Selection(None if target else [], None), progress=True, **arguments)
    if target:
        table = joined(legs)
        target.write(table.schema, [table], sheet="lineage")
    else:
        click.echo("\n".join(lineage_lines(legs, trials, arguments["metric"], terminal_width())))
