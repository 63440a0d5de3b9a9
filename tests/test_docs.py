"""The manual's samples run, its links lead somewhere, and its reference matches the code."""

import inspect
import re
import shlex
import sys

import pytest
from support import files

import tune_loggers
from tune_loggers.core.options import Options

PAGES = [files.ROOT / "README.md", files.ROOT / "CONTRIBUTING.md", *sorted((files.ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    (tmp_path / "samples.py").write_text("\n".join(blocks(page, "python")))
    files.run([sys.executable, "samples.py"], cwd=tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("tune-loggers") and " board " not in line:  # test_board.py runs that one.
            files.run([sys.executable, "-m", "tune_loggers", *shlex.split(line)[1:]], cwd=tmp_path)


def test_ci_runs_the_readmes_test_command():
    assert blocks(PAGES[0], "sh")[1] in (files.ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [title.lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", path.read_text())]


def test_the_reference_has_every_name_argument_and_option():
    reference = dict(re.findall(r"^\| `(\w+)(.*?)` \|", (files.ROOT / "docs" / "api.md").read_text(), re.MULTILINE))
    assert set(reference) == set(tune_loggers.__all__)
    for name, arguments in reference.items():
        if arguments:
            documented = re.findall(r"[(,] ?\**(\w+)", arguments)
            actual = inspect.signature(getattr(tune_loggers, name)).parameters
            assert documented == [argument for argument in actual if argument != "_ray_trace_ctx"], name
    manual = (files.ROOT / "docs" / "logging.md").read_text()
    assert all(f"`{option}`" in manual for option in Options({}).keywords())
