"""The lowest versions that the package declares are the ones that the ``oldest`` environment tests."""

import configparser
import importlib.metadata

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support import files


def versions(file, operator, *options):
    config = configparser.ConfigParser(interpolation=None)
    config.read(files.ROOT / file)
    lines = [line for section, option in options for line in config[section][option].splitlines() if line]
    bounds = {
        needed.name: [Version(bound.version) for bound in needed.specifier if bound.operator == operator]
        for needed in map(Requirement, lines)
    }
    assert all(bounds.values()), f"each needs a version with {operator}"
    return {name: version for name, (version,) in bounds.items()}


def declared():
    extras = [("options.extras_require", extra) for extra in ("plot", "report")]
    return versions("setup.cfg", ">=", ("options", "install_requires"), *extras)


def test_oldest_pins_each_lower_bound():
    pinned = versions("tox.ini", "==", ("testenv:oldest", "deps"))
    del pinned["setuptools"]
    assert pinned == declared()


@pytest.mark.old_ray
def test_those_versions_are_installed():
    assert {name: Version(importlib.metadata.version(name)) for name in declared()} == declared()
