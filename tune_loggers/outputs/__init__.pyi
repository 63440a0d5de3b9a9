from . import describe, destination, export, frames, plot, report, screens, status, table, terminal  # noqa: F401
