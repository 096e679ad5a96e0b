import dataclasses
import doctest
import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import imgsvd
from imgsvd.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_example_command(line):
    """Run a plain `imgsvd` command in this process, which is faster, and any other line in a shell."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["imgsvd"] and not {"|", "<", ">"} & set(words):
        result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    else:
        definition = f'imgsvd() {{ {shlex.quote(sys.executable)} -m imgsvd "$@"; }}'
        subprocess.run(["bash", "-o", "pipefail", "-c", f"{definition}; {line}"], check=True)


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_examples_run(page, samples, tmp_path, monkeypatch, threaded_workers):
    shutil.copytree(samples, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.splitlines():
                run_example_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([^)]+))?\)", read_prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    fields = [field.name for field in dataclasses.fields(imgsvd.Picture)]
    assert [name for name in [*imgsvd.__all__, *fields] if not re.search(rf"`{name}\b", manual)] == []
    assert [name for name in imgsvd.__all__ if not getattr(imgsvd, name).__doc__] == []


def test_importing_the_package_loads_no_library():
    code = "import sys, imgsvd; print(*{'numpy', 'PIL', 'click', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def list_modules_with_examples():
    files = sorted((ROOT / "imgsvd").rglob("*.py"))
    selected = (file for file in files if ">>> " in file.read_text(encoding="utf-8"))
    return [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in selected]


@pytest.mark.parametrize("name", list_modules_with_examples())
def test_docstring_examples_run(name, samples, tmp_path, monkeypatch):
    shutil.copytree(samples, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    result = doctest.testmod(module, globs={"imgsvd": imgsvd, "np": np}, optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed
