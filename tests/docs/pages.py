"""The manual's pages, as a Markdown parser reads them."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Block:
    code: str
    line: int  # of the opening fence
    heading: str
    output: str | None  # a `text` block straight after it


class Page:
    def __init__(self, name):
        self.name, self.path = name, ROOT / name

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    def blocks(self, language):
        found, heading = [], ""
        for token, following in pairwise([*self._tokens, None]):
            if token.type == "heading_open":
                heading = following.content
            elif token.type == "fence" and token.info == language:
                output = following.content if following and following.info == "text" else None
                found.append(Block(token.content, token.map[0] + 1, heading, output))
        return found

    def _inline(self, *kinds):
        return [child for token in self._tokens for child in token.children or () if child.type in kinds]

    @property
    def code_spans(self):
        return [span.content for span in self._inline("code_inline")]

    @property
    def links(self):
        return [link.attrGet("href") or link.attrGet("src") for link in self._inline("link_open", "image")]

    @property
    def anchors(self):
        """As GitHub makes them."""
        titles = (text for token, text in pairwise(self._tokens) if token.type == "heading_open")
        plain = ("".join(part.content for part in title.children) for title in titles)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in plain}

    def rows(self, first_heading):
        """The cells' Markdown, from the body of each table whose first column has that heading."""
        tables, is_inside = [], False
        for token in self._tokens:
            if token.type in ("table_open", "table_close"):
                is_inside = token.type == "table_open"
                tables += [[]] * is_inside
            elif token.type == "tr_open":
                tables[-1].append([])
            elif token.type == "inline" and is_inside:
                tables[-1][-1].append(token.content)
        return [row for head, *body in tables if head[0] == first_heading for row in body]


def quoted(cell):
    return re.findall("`([^`]+)`", cell)


PAGES = [
    Page(path.relative_to(ROOT).as_posix()) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]


def each_page(wanted=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)
