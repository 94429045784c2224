"""The shortest paths from the root."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.collections import LineCollection
from scipy.cluster.vq import kmeans, vq
from scipy.ndimage import gaussian_filter1d

from timeflow import keys
from timeflow.data.records import read_record
from timeflow.data.values import read_features
from timeflow.get.descriptions import described
from timeflow.numerics.arrays import Floats, Ints
from timeflow.pl._figure import INK, AxesLike, Drawn, finish, panels
from timeflow.pl._plane import Plane
from timeflow.pl._scatter import Coloring, draw_cells, holds_labels
from timeflow.pl._staging import labels_in_time_order
from timeflow.selection.cells import Cells, select_cells

MAX_PATHS = 500
_CANDIDATES = 5_000


@described
def paths(
    adata: AnnData,
    *,
    basis: str | None = None,
    markers: Sequence[str] | None = None,
    to: Cells | None = None,
    n_paths: int = 30,
    smooth: bool = True,
    color: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot some of the shortest paths from the root, on an embedding or on two markers.

    A star marks each root at which a path starts, and a ring marks each end.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.pseudotime` has run.
    {plane}
    to
        The cells at which paths may end, in any form that ``root`` takes, such as
        ``{"stage": "Monocyte"}``. By default, all cells.
    n_paths
        The most paths to draw. Their ends are spread over the cells of `to`.
    smooth
        Smooth each path. Otherwise it goes from cell to cell.
    color
        An ``obs`` column or a marker that colours the cells. By default, the pseudotime.
    {use_raw}
    {gene_symbols}
    {layer}
    key
        The ``key_added`` of :func:`timeflow.tl.pseudotime`.
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_marrow(500)
    >>> tf.tl.pseudotime(adata, root=adata.uns["root"])
    >>> tf.pl.paths(adata, markers=["CD34", "CD38"], color="stage", show=False).get_xlabel()
    'CD34'
    """
    if not 1 <= n_paths <= MAX_PATHS:
        raise ValueError(f"n_paths must be from 1 to {MAX_PATHS}, not {n_paths}.")
    slots = keys.Keys(key)
    parents = _read_parents(adata, slots)
    plane = Plane.of(adata, basis, markers, layer)
    if color is not None and holds_labels(adata, color):
        coloring = Coloring.of_labels(adata, color, labels_in_time_order(adata, color, slots.pseudotime))
    else:
        coloring = Coloring.of(adata, color or slots.pseudotime, layer, use_raw, gene_symbols)
    candidates = np.arange(adata.n_obs) if to is None else _targets(adata, to, slots, layer)
    routes = [_route(parents, end) for end in _spread(plane.points, candidates, n_paths)]
    lines = [_smoothed(plane.points[route]) if smooth else plane.points[route] for route in routes]

    (panel,) = panels(1, ax, size=(3.8, 3.6))
    draw_cells(panel, plane.points[:, 0], plane.points[:, 1], coloring)
    # A white edge keeps the paths in sight over dark cells.
    panel.add_collection(LineCollection(lines, colors="white", linewidths=1.8, alpha=0.7, zorder=3))
    panel.add_collection(LineCollection(lines, colors=INK, linewidths=0.7, zorder=3))
    starts, ends = (plane.points[np.unique([route[i] for route in routes])] for i in (0, -1))
    panel.scatter(ends[:, 0], ends[:, 1], s=10, color="white", edgecolors=INK, linewidths=0.7, zorder=4)
    panel.scatter(
        starts[:, 0], starts[:, 1], s=130, marker="*", color="white", edgecolors=INK, linewidths=0.8, zorder=5
    )
    plane.label(panel)
    coloring.explain([panel], ax)
    return finish([panel], ax, show, save, "paths")


def _targets(adata: AnnData, to: Cells, slots: keys.Keys, layer: str | None) -> Ints:
    """Find the cells where they were ordered: a plane is too flat to tell a rare population."""
    points = read_features(adata, read_record(adata, slots.prefix, "pseudotime").source).values
    return select_cells(adata, to, points, layer, "target")


def _read_parents(adata: AnnData, slots: keys.Keys) -> Ints:
    """Give each cell's parent, or −1 for a root."""
    if slots.tree not in adata.obsp:
        raise KeyError(f"adata.obsp has no {slots.tree!r}. Run tf.tl.pseudotime first.")
    tree = adata.obsp[slots.tree].tocoo()
    parents = np.full(adata.n_obs, -1)
    parents[tree.col] = tree.row
    record = read_record(adata, slots.prefix, "pseudotime")
    if record.n_cells != adata.n_obs and not adata.obs_names[parents < 0].isin(record["roots"]).all():
        raise ValueError(
            "The stored paths lead through cells that were removed. Run tf.tl.pseudotime again, "
            "or plot all cells and choose the ends with to=."
        )
    return parents


def _spread(points: Floats, candidates: Ints, n: int) -> Ints:
    """Choose up to `n` cells that stand for the candidates: those nearest to k-means centres."""
    candidates = candidates[np.isfinite(points[candidates]).all(axis=1)]
    if not len(candidates):
        raise ValueError("No cell at which a path could end has coordinates. Choose another basis=.")
    if len(candidates) <= n:
        return candidates
    sample = np.random.default_rng(0).choice(candidates, min(len(candidates), _CANDIDATES), replace=False)
    scaled = points[sample] / np.maximum(points[sample].std(axis=0), 1e-12)
    return np.unique(sample[vq(kmeans(scaled, scaled[:n])[0], scaled)[0]])


def _route(parents: Ints, end: int) -> list[int]:
    route = [end]
    while parents[route[-1]] >= 0:
        route.append(parents[route[-1]])
    return route[::-1]


def _smoothed(line: Floats) -> Floats:
    """Smooth a line and keep its ends, by mirroring it through them first."""
    steps = np.arange(len(line))
    places = np.linspace(0, steps[-1], 100)
    line = np.column_stack([np.interp(places, steps, coordinate) for coordinate in line.T])
    mirrored = np.pad(line, ((50, 50), (0, 0)), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(mirrored, 7, axis=0)[50:-50]
