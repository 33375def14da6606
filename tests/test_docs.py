"""The code, the links and the docstring examples. test_switching.py runs the switching guide."""

import doctest
import re
import textwrap
from pathlib import Path

import pytest
import torch

import iou_ext
from iou_ext import compat
from tests.support import make_boxes, make_leaf

pytestmark = pytest.mark.torch_integration

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Blocks marked `py` need a data set or a download, or go inside the package.
SNIPPETS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    if page.stem != "switching"
]
PUBLIC = [
    *(getattr(iou_ext, name) for name in iou_ext.__all__ if name not in ("Match", "Assignment")),
    *(getattr(compat, name) for name in compat.__all__),
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippet(code):
    """Runs among a trainer's variables. A snippet holds its own assertions."""
    pred, target = make_boxes(2, 40)
    variables = {"pred": make_leaf(pred), "target": target, "anchors": make_boxes(500)}
    exec(textwrap.dedent(code), {"torch": torch, "iou_ext": iou_ext, **variables})


@pytest.mark.parametrize("function", [*filter(callable, PUBLIC)], ids=lambda f: f.__name__)
def test_docstring_example(function):
    names = {"torch": torch, function.__name__: function}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
