"""Read ``--root``."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anndata import AnnData

FORMS = 'markers ("CD34 high, CD38 low"), a label ("stage=HSC"), "auto", or the names of cells'

_LEVELS = {"high": "high", "hi": "high", "+": "high", "low": "low", "lo": "low", "-": "low", "−": "low"}
_TERM = re.compile(r"(.+?)(?:[\s=:]+(high|hi|low|lo)|\s*([-+−]))", re.IGNORECASE)


@dataclass(frozen=True)
class RootText:
    """The root as it was typed. The reader needs its markers and label, before its cells can be looked up."""

    text: str

    @property
    def signature(self) -> dict[str, str]:
        """Get each marker's level, or nothing if the text is not made of such terms."""
        terms = [_TERM.fullmatch(term.strip()) for term in self.text.split(",") if term.strip()]
        if not all(term and "=" not in term[1] for term in terms):
            return {}
        return {term[1]: _LEVELS[(term[2] or term[3]).lower()] for term in terms if term}

    @property
    def label_key(self) -> str | None:
        """Get the column before the equals sign, if there is one."""
        return None if self.signature or "=" not in self.text else self.text.partition("=")[0].strip()

    def resolve(self, adata: AnnData) -> Any:
        """Get the argument for ``root=``."""
        text = self.text.strip()
        key, _, value = (part.strip() for part in text.partition("="))
        if text == "auto" or text in adata.obs_names:
            return text
        if value and key in adata.obs:
            return {key: value}
        if self.signature:
            return self.signature
        cells = [name.strip() for name in text.split(",")]
        if all(name in adata.obs_names for name in cells):
            return cells
        known = f" The columns are {list(adata.obs)}." if self.label_key else ""
        raise ValueError(
            f"--root {text!r} is not understood. Give {FORMS}, like {adata.obs_names[0]!r}.{known}"
        )
