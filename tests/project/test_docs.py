"""The examples, the docs' code and links, and the docstrings."""

import importlib
import inspect
import re

import pytest

import streamcopy as sc
from support.basics import TESTS
from support.programs import run_code

ROOT = TESTS.parent
PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SNIPPETS = {
    f"{page.stem}-{i}": code
    for page, text in PAGES.items()
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
EXAMPLES = {
    "checkpoint": "6 tensors saved as they were, and loaded again",
    "double_buffer": "32 messages arrived intact",
    "embedding_gradient": "2048 gradients added",
    "kv_cache_offload": "3 sequences swapped out and back, intact",
    "offload": "3 steps trained, with the student asleep between them",
    "prefetch_input_loop": "20 batches arrived intact",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda each: each.stem)
def test_an_example_runs(path, tmp_path):
    assert run_code(path.read_text(), tmp_path) == EXAMPLES[path.stem]


@pytest.mark.parametrize("code", SNIPPETS.values(), ids=SNIPPETS)
def test_a_snippet_runs_and_prints_what_it_says(code, tmp_path):
    run_code(code, tmp_path)


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles)}

    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or anchor not in anchors(target):
                broken.append((page.name, name, anchor))
    assert broken == []


def test_the_reference_names_everything_public():
    pages = "".join(PAGES.values())
    assert [name for name in [*sc.__all__, *sc.settings()] if f"`{name}" not in pages] == []


@pytest.mark.parametrize("name", ["", ".testing", ".rmm", ".torch"])
def test_every_public_name_has_a_docstring(name):
    if name in (".rmm", ".torch"):
        pytest.importorskip(name[1:], reason=f"needs {name[1:]}")
    module = importlib.import_module("streamcopy" + name)
    public = {each: getattr(module, each) for each in module.__all__}
    for owner, kind in list(public.items()):
        members = vars(kind).items() if inspect.isclass(kind) else ()
        public |= {
            f"{owner}.{member}": value
            for member, value in members
            if member[0] != "_" and (inspect.isroutine(value) or isinstance(value, property))
        }

    def says_something(name, thing):
        lines = (thing.__doc__ or "").strip().splitlines()
        return any(not line.startswith(name.rpartition(".")[2] + "(") for line in lines)

    assert [each for each in public.items() if not says_something(*each)] == []


def test_the_version_is_the_same_everywhere():
    assert f"VERSION {sc.__version__} " in (ROOT / "CMakeLists.txt").read_text()
    assert f"## {sc.__version__}\n" in PAGES[ROOT / "CHANGELOG.md"]
    assert f'\nversion = "{sc.__version__}"' in (ROOT / "pyproject.toml").read_text()
