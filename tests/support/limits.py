"""Limits that no quick test could reach, such as a wait of 30 s or a sheet of a million rows."""

import importlib
import re
from functools import cache

from support.files import ROOT


@cache
def _modules_with(name):
    paths = [path for path in (ROOT / "tune_loggers").rglob("*.py") if re.search(rf"\b{name}\b", path.read_text())]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths]
    return [module for module in map(importlib.import_module, names) if hasattr(module, name)]


def set_limit(monkeypatch, name, value):
    """Change the package's constant of this name, in whichever modules have it."""
    assert _modules_with(name), f"the package has no {name}"
    for module in _modules_with(name):
        monkeypatch.setattr(module, name, value)
