"""What `make docs` does not check: links in pages outside docs/, and that the generated reference is whole."""

import re
from types import SimpleNamespace

import pytest
from markdown.extensions.toc import slugify

from docs.hooks import reference, repository_links
from megaflow.schemas.events import PAYLOADS
from megaflow.schemas.settings import Settings
from tests.docs.guides import ROOT

OUTSIDE_DOCS = sorted([*ROOT.glob("*.md"), *ROOT.glob("examples/*/README.md")])


@pytest.mark.parametrize("page", OUTSIDE_DOCS, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings], f"{path}#{anchor}"


def test_a_broken_link_out_of_the_docs_is_a_warning_which_fails_the_strict_build(caplog):
    page, config = SimpleNamespace(file=SimpleNamespace(src_uri="index.md")), SimpleNamespace(docs_dir=ROOT / "docs")

    repository_links.on_page_markdown("[a](../README.md) [b](../MISSING.md)", page, config, None)

    assert caplog.messages == ["index.md links to ../MISSING.md, which does not exist"]


def test_the_reference_has_every_setting_and_says_what_each_means():
    text = "\n".join(reference.settings())

    assert [name for name in Settings.model_fields if not re.search(rf"^(\| `|### `\[){name}\b", text, re.M)] == []
    unexplained = re.findall(r"^\| `(\w+)` .*\|  \|$", text, re.MULTILINE)
    assert set(unexplained) <= {"temperature", "top_p", "reasoning_effort"}  # The model's API defines these.


def test_the_reference_has_every_event():
    assert set(re.findall(r"^#### `(.*)`", "\n".join(reference.events()), re.MULTILINE)) == set(PAYLOADS)


def test_the_reference_has_nested_commands_with_their_flags():
    _, section = "\n".join(reference.commands()).split("## tasks check\n")

    assert "| `--retry-failed` |" in section.partition("\n## ")[0]
