"""Every `python` block in the README and the docs runs. The blocks of a page share a namespace."""

import re
import sys
import types
from pathlib import Path

import cloudpickle
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:|#)([^)#\s]+)")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JSWARM_DATA", raising=False)
    # Dataclasses, and so Flax modules, look their own module up.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # Workers cannot import it, so its functions travel as those of a script do.
    cloudpickle.register_pickle_by_value(module)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        # Blank lines make a traceback point at the page's own line.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, str(page), "exec"), vars(module))


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in LINK.findall(re.sub(r"(?s)```.*?```", "", page.read_text()))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
