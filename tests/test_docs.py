"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import sparsewire as sw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, monkeypatch):
    (script := tmp_path / "sample.py").write_text(code_of(page))
    monkeypatch.chdir(tmp_path)
    if "launch(" in code_of(page):  # Workers import the main module, so it has to be this one.
        subprocess.run([sys.executable, script], check=True, env=os.environ | {"PYTHONWARNINGS": "error::UserWarning"})
    else:
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for name in re.findall(r"\bsw\.(\w+)", page.read_text()):
        assert hasattr(sw, name), name
