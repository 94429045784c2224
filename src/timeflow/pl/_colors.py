"""Colours that colour-blind readers can tell apart, unless scanpy has stored others."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.colors import to_hex

from timeflow import keys

# Six of Okabe and Ito's colours. Each later one is as far as possible from those before it in CIELAB,
# under normal vision and under simulated protanopia and deuteranopia.
PALETTE = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#663311", "#bbdd88"),
    *("#771166", "#5588ff", "#ffbbbb", "#333399", "#663344", "#cc3344", "#55ddee", "#dd8855"),
    *("#227777", "#994400", "#ddbb55", "#aabb88", "#447744", "#6699ee", "#445588", "#cc6666"),
)
UNLABELLED = "#b8b8b8"
COLORMAP = "viridis"


def distinct_colors(n: int) -> list[str]:
    """Choose `n` colours."""
    if n <= len(PALETTE):
        return list(PALETTE[:n])
    return [to_hex(color) for color in colormaps[COLORMAP](np.linspace(0, 1, n))]


def palette(adata: AnnData, key: str | None, names: Iterable[object]) -> dict[str, str]:
    """Colour some labels of ``obs[key]`` as in ``uns[f"{key}_colors"]``, or else alike in every plot."""
    wanted = [str(name) for name in names]
    if key is not None and key in adata.obs:
        categories = [str(category) for category in pd.Categorical(adata.obs[key]).categories]
        for colors in (adata.uns.get(keys.colors(key), ()), PALETTE):
            known = dict(zip(categories, colors, strict=False))
            if all(name in known for name in wanted):
                return {name: to_hex(known[name]) for name in wanted}
    return dict(zip(wanted, distinct_colors(len(wanted)), strict=True))
