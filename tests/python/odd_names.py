"""Names that mean something to a browser, a shell, a terminal or a file system."""

import json

NAMES = [
    "<script>",
    "</script><img src=x onerror=alert(1)>",
    "<!--",
    "]]>&amp;",
    "\"'`",
    "$(touch made)",
    "../escaped",
    "two\nPASS lines",
    "\x1b[2J\x07\r\u202e",
    "{}%s\\",
]


def scenario_of(names, keys='num_embeddings = 1\nsharding_type = "row_wise"', head=""):
    tables = (f"[[tables]]\nname = {json.dumps(n)}\nembedding_dim = 4\n{keys}\n" for n in names)
    return head + "\n" + "".join(tables)
