"""The manual's examples run, and its links, signatures and quoted messages are true."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from support.flax import import_nnx

import mircuda_jax as mx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each is padded to start on its own line of the page, which tracebacks then show."""
    text = page.read_text()
    blocks = (x for x in FENCE.finditer(text) if x[1] in ("python", "py"))
    return ["\n" * text.count("\n", 0, x.start(2)) + x[2] for x in blocks]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda x: x.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    blocks = python_blocks(page)
    if any("nnx" in block for block in blocks):
        import_nnx()
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with mx.options(fallback="allow"):  # the default, which conftest.py changes
        for block in blocks:
            exec(compile(block, page, "exec"), namespace)


def test_links_lead_somewhere():
    def resolves(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [x.name for x in PAGES[1:] if f"]({x.relative_to(ROOT)})" not in readme] == []


def test_the_reference_has_every_public_name():
    named = set(re.findall(r"`mx\.([\w.]+)", prose(ROOT / "docs" / "reference.md")))
    assert named == {*mx.__all__, "flax", *(f"flax.{name}" for name in mx.flax.__all__)}


@pytest.mark.parametrize("prefix", ["mx.", "mx.flax."])
def test_the_reference_has_the_real_arguments(prefix):
    if prefix == "mx.flax.":
        import_nnx()
    module = mx if prefix == "mx." else mx.flax
    reference = prose(ROOT / "docs" / "reference.md")
    signatures = re.findall(rf"`{re.escape(prefix)}(\w+)\((.*?)\)`", reference)
    assert signatures
    for name, arguments in signatures:
        shown = ast.parse(f"def f({arguments}): pass").body[0].args
        function = getattr(module, name)
        real = inspect.signature(function.__init__ if inspect.isclass(function) else function)
        real = [x for x in real.parameters.values() if x.name != "self"]
        by_position = [x.name for x in real if x.kind <= x.POSITIONAL_OR_KEYWORD]
        by_keyword = [x.name for x in real if x.kind == x.KEYWORD_ONLY]
        assert [x.arg for x in shown.args] == by_position, name
        assert [x.arg for x in shown.kwonlyargs] == by_keyword, name


def strings_by_file():
    for path in (ROOT / "mircuda_jax").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        yield "\n".join(str(x.value) for x in nodes if isinstance(x, ast.Constant))
    for path in (ROOT / "ffi" / "runtime").iterdir():
        yield "\n".join(re.findall(r'"(.*?)"', path.read_text()))


def test_troubleshooting_quotes_real_messages():
    def is_in(strings, message):
        return all(part.strip() in strings for part in message.split("…"))

    rows = prose(ROOT / "docs" / "troubleshooting.md")
    messages, files = re.findall(r"^\| `(.+?)` \|", rows, re.MULTILINE), list(strings_by_file())
    assert messages
    assert [x for x in messages if not any(is_in(strings, x) for strings in files)] == []
