"""The code of the README and the manual, as it is printed."""

import re
from pathlib import Path

import timeflow as tf

_ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^```(python|console|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The kind and the code of each page's blocks.
PAGES = {
    path.stem: blocks
    for path in sorted([_ROOT / "README.md", *_ROOT.glob("docs/*.md"), *_ROOT.glob("docs/guides/*.md")])
    if (blocks := _BLOCK.findall(path.read_text(encoding="utf-8")))
}


def run_printed(page, words, **names):
    """Run the one block of a page that holds some `words`, and give its variables."""
    (code,) = (code for _, code in PAGES[page] if words in code)
    exec(code, names := {"tf": tf} | names)
    return names
