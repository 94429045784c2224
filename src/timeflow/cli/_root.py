"""Read ``--root``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anndata import AnnData

FORMS = (
    'markers ("CD34 high, CD38 < 500" or "CD34+CD38-"), a gate, a label ("stage=HSC"), "auto", '
    "or the names of cells"
)


# The imports wait in the methods, to keep --help quick.
@dataclass(frozen=True)
class RootText:
    """The root as it was typed. The reader needs its markers and label, before its cells can be looked up."""

    text: str

    def signature(self, panel: Sequence[str] = ()) -> dict[str, str]:
        """Get the markers that are asked to be high or low."""
        from timeflow.selection.conditions import parse_conditions, read_level

        return {name: wanted for name, wanted in parse_conditions(self.text, panel) if read_level(wanted)}

    @property
    def label_key(self) -> str | None:
        """Get the column of the first label, if there is one."""
        from timeflow.selection.conditions import parse_conditions, read_level, read_limits

        conditions = parse_conditions(self.text)
        return next((key for key, value in conditions if not (read_level(value) or read_limits(value))), None)

    def resolve(self, adata: AnnData, what: str = "--root") -> Any:
        """Get the argument for ``root=``."""
        from timeflow.selection.cells import read_conditions

        text = self.text.strip()
        if text == "auto" or text in adata.obs_names:
            return text
        cells = [name.strip() for name in text.split(",")]
        if all(name in adata.obs_names for name in cells):
            return cells
        if conditions := read_conditions(adata, text):
            # A mapping cannot name a marker twice.
            return dict(conditions) if len(dict(conditions)) == len(conditions) else text
        raise ValueError(f"{what} {text!r} is not understood. Give {FORMS}, like {adata.obs_names[0]!r}.")
