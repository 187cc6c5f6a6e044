"""Links, anchors and paths must lead somewhere. Addresses on the web are not followed."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .marks import PageError
from .page import Page, read_page

# A pattern, a placeholder in capitals or a space shows that a span is more than a path.
_PLAIN_PATH = re.compile(r"([a-z_.]+)/[a-z0-9_./-]*")


@cache
def _anchors_of(path: Path) -> set[str]:
    return read_page(path).anchors


def linked_file(page: Page, link: str) -> Path | None:
    address = urlsplit(link)
    if address.scheme or address.netloc:
        return None
    return (page.path.parent / unquote(address.path)).resolve() if address.path else page.path


def check_link(page: Page, link: str) -> None:
    target = linked_file(page, link)
    if target is None:
        return
    if not target.exists():
        raise PageError(f"the link to {link} leads to no file")
    anchor = unquote(urlsplit(link).fragment)
    if anchor and target.suffix == ".md" and anchor not in _anchors_of(target):
        raise PageError(f"{target.name} has no heading #{anchor}")


def check_path(root: Path, span: str) -> None:
    path = _PLAIN_PATH.fullmatch(span)
    if path is None or path[1] in ("build", ".", "..") or not (root / path[1]).is_dir():
        return
    if not (root / span).exists():
        raise PageError(f"there is no {span}")
