"""Read the gates that ``pp.gate`` stored."""

import re
from collections.abc import Collection, Iterable

import numpy as np
from anndata import AnnData

from timeflow import keys
from timeflow.numerics.arrays import Mask
from timeflow.panel.matching import suggest


def gate_names(adata: AnnData) -> list[str]:
    """List the gates, parents first."""
    return list(adata.obsm[keys.GATES].columns) if keys.GATES in adata.obsm else []


def find_gate(name: str, known: Collection[str]) -> str | None:
    """Find a gate by its name. Programs write the dot of ``NK1.1+`` as a slash or an underscore."""
    if (stored := keys.storable(name)) in known:
        return stored
    alike = [own for own in known if re.sub(r"[./]", "_", own) == re.sub(r"[./]", "_", name)]
    return alike[0] if len(alike) == 1 else None


def in_gates(adata: AnnData, wanted: Iterable[str]) -> Mask:
    """Flag the cells that are in any of these gates."""
    known = gate_names(adata)
    if not known:
        raise KeyError("adata has no gates, and obs has no column 'gate'. Run tf.pp.gate first.")
    inside = np.zeros(adata.n_obs, bool)
    for name in map(str, wanted):
        if (column := find_gate(name, known)) is None:
            alike = [own for own in known if own.endswith(keys.storable(f"/{name}"))]
            raise KeyError(f"There is no gate {name!r}. {suggest(name, alike or known)}")
        inside |= adata.obsm[keys.GATES][column].to_numpy(bool, na_value=False)
    return inside
