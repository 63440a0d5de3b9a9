"""The manual's samples run, its links lead somewhere, and its reference matches the code."""

import inspect
import re
import runpy
import shlex
import sys
import typing
from types import SimpleNamespace

import pytest
import typing_extensions
from support import cli, files

import tune_loggers

PAGES = [files.ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted((files.ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.usefixtures("shared_ray", "no_frameworks")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    (tmp_path / "samples.py").write_text("\n".join(blocks(page, "python")))
    files.run([sys.executable, "samples.py"], cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("tune-loggers") and " board " not in line and "--watch" not in line:  # Those never end.
            done = cli.call(*shlex.split(line)[1:])
            assert done.returncode == 0, (line, done.stderr)


def test_ci_runs_the_readmes_test_command():
    (command,) = [block for block in blocks(PAGES[0], "sh") if "tox" in block]
    assert command in (files.ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-").replace(",", "") for title in re.findall(r"#+ (.*)", path.read_text())
            ]


@pytest.mark.slow
@pytest.mark.full
def test_the_reference_is_current_and_every_argument_is_described():
    api = SimpleNamespace(**runpy.run_path(str(files.ROOT / "docs" / "make_api.py")))
    assert sorted(" ".join(api.SECTIONS.values()).split()) == sorted(tune_loggers.__all__)
    assert (files.ROOT / "docs" / "api.md").read_text() == api.page(), "run docs/make_api.py"
    for name in set(tune_loggers.__all__) - {"LOGGERS", "Mode", *api.GIVEN}:
        value = getattr(tune_loggers, name)
        described = [field.lstrip("*") for field in api.fields(inspect.cleandoc(value.__doc__))]
        if value.__module__ != "tune_loggers.functions":  # Those only pass their arguments on to `Sweep`.
            assert {parameter.name for parameter in api.parameters(value)} <= set(described), name
        for key, method in api.methods(name).items():
            for parameter in api.parameters(method) if callable(method) else ():
                assert parameter.name in method.__doc__, (name, key)


def test_every_option_is_described():
    hints = typing.get_type_hints(tune_loggers.tf2_logger_creator_factory, localns={"Unpack": typing_extensions.Unpack})
    options = typing.get_args(hints["options"])[0].__annotations__
    assert "upload_every" in options
    manual = (files.ROOT / "docs" / "logging.md").read_text()
    assert all(f"`{option}`" in manual and option in tune_loggers.Logger.__doc__ for option in options)
