"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
OPTIONAL = ("gymnasium", "stable_baselines3", "torch", "torchrl", "ray", "pandas", "polars", "optuna", "minari", "h5py")


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def name_of(page):
    return page.name if page == README else page.relative_to(ROOT / "docs").as_posix()


def links_in(page):
    """The file and the heading that each link leads to."""
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / name).resolve() if name else page, anchor


def anchors_in(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page) and page != TUTORIAL], ids=name_of)
def test_the_examples_run(page, tmp_path):
    code = python_in(page)
    for module in OPTIONAL:
        if re.search(rf"\b{module}\b|to_{module}", code):
            pytest.importorskip(module)
    (script := tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    (tmp_path / "tune.py").write_text(python_in(TUTORIAL))
    steps = re.findall(r"^```sh\n([^`]*)^```\n\n```text\n([^`]*)^```", TUTORIAL.read_text(), re.MULTILINE)
    assert len(steps) == TUTORIAL.read_text().count("```sh") - 1  # all but the installation
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for commands, shown in steps:
        done = subprocess.run(
            ["sh", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=90
        )
        assert (done.returncode, done.stdout) == (0, shown), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in links_in(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors_in(target), f"{target.name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links_in(README)}
    # The contributors' pages may be listed by one of themselves.
    inner = [page for page in listed if page in PAGES and name_of(page).startswith("contributing")]
    listed |= {target for page in inner for target, _ in links_in(page) if target.parent.name == "contributing"}
    assert [name_of(page) for page in PAGES[1:] if page not in listed] == []
