"""The layers, the public names, and installing the package."""

import ast
import doctest
import importlib
import re
import shutil
import sys
import zipfile

import pytest
from support import files

import tune_loggers

SOURCE = files.ROOT / "tune_loggers"
MODULES = sorted(SOURCE.rglob("*.py"))
# Imports point down this list, and never sideways.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"functions"},
    {"creator"},
    {"board"},
    {"integrations"},
    {"sweep"},
    {"outputs"},
    {"analysis"},
    {"reading"},
    {"loggers", "writers"},
    {"formats"},
    {"storage"},
    {"core"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would hide from this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.any_version
def test_imports_point_down_and_only_integrations_know_ray():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for path in MODULES:
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for name in imports(path):
            package, other, *_ = [*name.split("."), own]
            assert package != "ray" or own == "integrations", path
            assert package != "tune_loggers" or other == own or depth[other] > depth[own], (path, name)


def test_the_commands_get_their_answers_only_from_the_methods_of_sweep():
    path = SOURCE / "cli.py"
    lower = tuple(f"tune_loggers.{layer}" for layer in ("outputs.", "analysis", "reading"))
    assert not [name for name in imports(path) if name.startswith(lower)]
    assert set(re.findall(r"\boutputs\.(\w+)", path.read_text())) == {"screens", "terminal"}  # They only lay out.
    asked = set(re.findall(r"\bsweep\.(\w+)", path.read_text().replace("tune_loggers.sweep", "")))
    assert "leaderboard" in asked
    assert asked <= set(dir(tune_loggers.Sweep))


def test_every_public_name_loads():
    assert "Sweep" in tune_loggers.__all__
    assert all(getattr(tune_loggers, name) for name in tune_loggers.__all__)
    with pytest.raises(AttributeError):
        _ = tune_loggers.NoSuchName


@pytest.mark.parametrize("path", [path for path in MODULES if ">>>" in path.read_text()], ids=lambda path: path.stem)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(files.ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    copy, target = tmp_path / "copy", tmp_path / "installed"
    shutil.copytree(SOURCE, copy / "tune_loggers", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(files.ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        files.run([*pip, "wheel", "--no-deps", "-w", tmp_path, copy])
        (requirement,) = tmp_path.glob("*.whl")
        assert "tune_loggers/py.typed" in zipfile.ZipFile(requirement).namelist()
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            files.run([*git, *command])
        requirement = f"git+{copy.as_uri()}"
    files.run([*pip, "install", "--no-deps", "--target", target, requirement])
    place = {"cwd": tmp_path, "env": {"PYTHONPATH": str(target)}}
    code = (
        "import tune_loggers as t; t.tf2_logger_creator_factory('a', 'logs')({}).on_result({'x': 7}); print(t.__file__)"
    )
    assert files.run_python(code, **place).stdout.startswith(str(target))
    assert files.run([target / "bin" / "tune-loggers", "export", "logs"], **place).stdout.endswith(",1,7\n")
