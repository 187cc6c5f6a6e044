"""Runs the manual's commands, and checks its output, examples, flags and links.

Exit status: 0 all held, 1 a page is wrong, 2 bad arguments, 3 there is no program.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .blocks import BlockChecker, NotRunError
from .flags import Usage
from .marks import PageError
from .page import Page, read_page
from .references import check_link, check_path, linked_file
from .workspace import Workspace


class ManualChecker:
    def __init__(self, root: Path, program: Path) -> None:
        self.counts: Counter[str] = Counter()
        self._root = root
        self._program = program
        self._usage = Usage(program)

    def check_page(self, page: Page) -> None:
        for mark in page.stray_marks:
            with self._at(page, mark.line):
                raise PageError("no code block follows this mark")
        for link in page.links:
            with self._at(page, link.line):
                check_link(page, link.text)
        for span in page.spans:
            with self._at(page, span.line):
                check_path(self._root, span.text)
                self._usage.check_span(span.text)
        with tempfile.TemporaryDirectory(prefix="shardsim-docs-") as folder:
            blocks = BlockChecker(
                self._root, self._usage, lambda: Workspace(self._root, self._program, Path(folder))
            )
            for block in page.blocks:
                with self._at(page, block.line):
                    self.counts["checked" if blocks.check(block) else "skipped"] += 1

    def check_all_are_listed(self, readme: Page, pages: list[Page]) -> None:
        listed = {linked_file(readme, link.text) for link in readme.links}
        for page in pages:
            with self._at(page, 1):
                if page.path not in listed:
                    raise PageError("the README does not link to this page")

    @contextmanager
    def _at(self, page: Page, line: int) -> Iterator[None]:
        place = f"{os.path.relpath(page.path, self._root)}:{line}"
        try:
            yield
        except PageError as error:
            self.counts["wrong"] += 1
            print(f"{place}: {error}", flush=True)
        except NotRunError as reason:
            self.counts["skipped"] += 1
            print(f"{place}: skipped: {reason}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/docs", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="default: all of them")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="the checkout")
    arguments = parser.parse_args()
    root = arguments.root.resolve()
    manual = [*sorted(root.glob("docs/*.md")), *root.glob("CONTRIBUTING.md")]
    paths = arguments.pages or [root / "README.md", *manual]
    for path in paths:
        if not path.is_file():
            parser.error(f"there is no page {path}")
    program = Path(os.environ.get("SHARDSIM", root / "build/release/bin/shardsim")).resolve()
    if not (program.is_file() and os.access(program, os.X_OK)):
        print(f"ci/docs: {program} is not a program. Build it, or set SHARDSIM.", file=sys.stderr)
        return 3

    checker = ManualChecker(root, program)
    pages = [read_page(path.resolve()) for path in paths]
    for page in pages:
        start = time.monotonic()
        checker.check_page(page)
        print(f"{time.monotonic() - start:5.1f} s  {page.path.name}", flush=True)
    if not arguments.pages:
        checker.check_all_are_listed(pages[0], pages[1:])
    counts = checker.counts
    print(
        f"docs: {counts['wrong']} wrong; {counts['checked']} blocks held "
        f"and {counts['skipped']} were skipped"
    )
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
