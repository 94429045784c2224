"""Read ``--root``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anndata import AnnData

FORMS = (
    'markers ("CD34 high, CD38 low" or "CD34+CD38-"), a label ("stage=HSC"), "auto", or the names of cells'
)

_HIGH, _LOW = "high|hi|pos", "low|lo|neg"
# A hyphen that runs on into a word may be part of a name, as in HLA-DR. Only the panel can tell.
_TERM = re.compile(
    rf"""(?P<name>[^,]+?)
    (?P<level> [\s=:]+(?i:{_HIGH}|{_LOW})\b | (?:{_HIGH}|{_LOW})(?=[\s/A-Z]|$) | \s*(?:\++|−|-(?=[\s/]|$)) )
    [\s/]*""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class RootText:
    """The root as it was typed. The reader needs its markers and label, before its cells can be looked up."""

    text: str

    def signature(self, panel: Sequence[str] = ()) -> dict[str, str]:
        """Get each marker's level, or nothing if the text is not made of such terms."""
        levels: dict[str, str] = {}
        for part in filter(None, map(str.strip, self.text.split(","))):
            whole = _TERM.fullmatch(part)
            terms = [whole] if whole and whole["name"] in panel else list(_TERM.finditer(part))
            if "".join(term[0] for term in terms) != part or any("=" in term["name"] for term in terms):
                return {}
            for term in terms:
                *negative, last = _split_at_minus(term["name"], panel) or [term["name"]]
                high = re.search(rf"\+|{_HIGH}", term["level"], re.IGNORECASE)
                levels |= dict.fromkeys(negative, "low") | {last: "high" if high else "low"}
        return levels

    @property
    def label_key(self) -> str | None:
        """Get the column before the equals sign, if there is one."""
        return None if self.signature() or "=" not in self.text else self.text.partition("=")[0].strip()

    def resolve(self, adata: AnnData) -> Any:
        """Get the argument for ``root=``."""
        text = self.text.strip()
        key, _, value = (part.strip() for part in text.partition("="))
        if text == "auto" or text in adata.obs_names:
            return text
        if value and key in adata.obs:
            return {key: value}
        cells = [name.strip() for name in text.split(",")]
        if all(name in adata.obs_names for name in cells):
            return cells
        if signature := self.signature(list(adata.var_names)):
            return signature
        known = f" The columns are {list(adata.obs)}." if self.label_key else ""
        raise ValueError(
            f"--root {text!r} is not understood. Give {FORMS}, like {adata.obs_names[0]!r}.{known}"
        )


def _split_at_minus(name: str, panel: Sequence[str]) -> list[str]:
    """Read ``CD38-HLA-DR`` as markers of the panel, if it can be."""
    # Imported here to keep --help quick.
    from timeflow.access.markers import matching_markers

    pieces, markers = name.split("-"), []
    while pieces:
        starts = ["-".join(pieces[:n]) for n in range(len(pieces), 0, -1)]
        longest = next((start for start in starts if matching_markers(start, panel)), None)
        if longest is None:
            return []
        markers.append(longest)
        pieces = pieces[longest.count("-") + 1 :]
    return markers
