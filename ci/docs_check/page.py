"""A Markdown page, reduced to the parts that can be checked."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from .marks import has_marks


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    comments: str  # Those just above it.


@dataclass(frozen=True)
class Mention:
    line: int
    text: str


@dataclass
class Page:
    path: Path
    blocks: list[Block] = field(default_factory=list)
    links: list[Mention] = field(default_factory=list)
    spans: list[Mention] = field(default_factory=list)  # Code within a sentence or a table.
    stray_marks: list[Mention] = field(default_factory=list)
    anchors: set[str] = field(default_factory=set)


def read_page(path: Path) -> Page:
    page = Page(path)
    headings: Counter[str] = Counter()
    comments = ""
    line = 0
    previous = ""
    for token in MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8")):
        if token.type in ("fence", "code_block"):
            line = _line_of(token, line)
            page.blocks.append(Block(line, token.info.strip() or "text", token.content, comments))
        elif token.type != "html_block" and has_marks(comments):
            page.stray_marks.append(Mention(line, comments))
        line = _line_of(token, line)
        comments = comments + token.content if token.type == "html_block" else ""
        _add_mentions(token, line, page)
        if previous == "heading_open":
            page.anchors.add(_anchor_of(token, headings))
        previous = token.type
    if has_marks(comments):
        page.stray_marks.append(Mention(line, comments))
    return page


def _line_of(token: Token, otherwise: int) -> int:
    return token.map[0] + 1 if token.map else otherwise


def _add_mentions(parent: Token, line: int, page: Page) -> None:
    for token in parent.children or [parent]:
        if token.type == "softbreak":
            line += 1
        elif token.type == "code_inline":
            page.spans.append(Mention(line, token.content))
        elif token.type in ("link_open", "image"):
            page.links.append(Mention(line, str(token.attrGet("href") or token.attrGet("src"))))
        elif token.type in ("html_block", "html_inline"):
            for target in re.findall(r'\b(?:href|src)="([^"]*)"', token.content):
                page.links.append(Mention(line, target))


def _anchor_of(heading: Token, seen: Counter[str]) -> str:
    """By GitHub's rule, under which a repeated heading gets a number."""
    text = "".join(token.content for token in heading.children or [])
    anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
    seen[anchor] += 1
    return anchor if seen[anchor] == 1 else f"{anchor}-{seen[anchor] - 1}"
