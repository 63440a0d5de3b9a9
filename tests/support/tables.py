"""All that the public functions tell of a table of results."""

import csv
import tempfile
from pathlib import Path

from tune_loggers import export_results, read_results


def exactly(path, **options):
    """Each column, in order, with its type and cells. The values tell 1 from True, and the export NaN from a gap."""
    frame = read_results(path, **options)
    with tempfile.TemporaryDirectory() as directory:
        export_results(path, exported := Path(directory, "out.csv"), **options)
        with open(exported, newline="", encoding="utf-8-sig") as stream:
            _, *rows = csv.reader(stream)
    cells = zip(frame, zip(*rows, strict=True), strict=True)
    return [(name, frame[name].dtype, repr(frame[name].tolist()), texts) for name, texts in cells]


def names(columns):
    return [name for name, *_ in columns]


def select(columns, wanted):
    return [columns[names(columns).index(name)] for name in wanted]
