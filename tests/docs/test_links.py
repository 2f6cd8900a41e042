"""Whatever the manual points to in this repository is there."""

import re
from urllib.parse import unquote

from tests.docs.pages import PAGES, ROOT, Page, each_page

PACKAGE = ROOT / "dloss_hf"
LAYERS = "|".join(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
OWN_PATH = re.compile(rf"(?<![\w/.-])(?:tests|examples|benchmarks|docs|dloss_hf|{LAYERS})/[\w./-]*")


def is_broken(page, link):
    place, _, anchor = unquote(link).partition("#")
    path = page.path.parent / place if place else page.path
    return not path.exists() or bool(anchor and anchor not in Page(path).anchors)


@each_page()
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in page.links if not link.startswith("https://") and is_broken(page, link)] == []


@each_page()
def test_a_path_in_code_exists(page):
    code = " ".join([*page.code_spans, *(block.code for block in page.blocks("bash"))])
    paths = OWN_PATH.findall(code)
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []


def test_the_manuals_first_page_leads_to_every_other():
    linked = {f"docs/{link.partition('#')[0]}" for link in Page("docs/README.md").links}
    assert {page.name for page in PAGES if page.name.startswith("docs/")} - linked == {"docs/README.md"}


def test_the_pages_that_the_source_names_exist():
    source = " ".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named
    assert named <= {page.name for page in PAGES}
