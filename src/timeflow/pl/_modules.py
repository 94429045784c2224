"""The curves that groups of genes share."""

from anndata import AnnData
from matplotlib.lines import Line2D

from timeflow import get, keys
from timeflow.data.records import read_record
from timeflow.get.descriptions import described
from timeflow.pl._colors import palette
from timeflow.pl._figure import AxesLike, Drawn, finish, label, legend, panels, same_limits, time_label

_NAMED = 3


@described
def modules(
    adata: AnnData,
    *,
    gene_symbols: str | None = None,
    key: str = keys.TIMEFLOW,
    ncols: int = 4,
    save: bool | str | None = None,
    ax: AxesLike | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot each module's mean curve in each lineage, with a band that holds the middle half of its genes.

    A panel's title names the genes of the module that change most.

    Parameters
    ----------
    adata
        Cells on which :func:`timeflow.tl.modules` has run.
    key
        The ``key_added`` of :func:`timeflow.tl.modules`.
    {gene_symbols}
    {ncols}
    {output}

    Examples
    --------
    >>> adata = tf.datasets.simulated_counts(600, 300)
    >>> tf.tl.trends(adata, pseudotime_key="true_time", fate_key="true_branch_masks")
    >>> tf.tl.modules(adata, n_modules=4)
    >>> len(tf.pl.modules(adata, show=False))
    4
    """
    slots = keys.Keys(key)
    record = read_record(adata, slots.modules, "modules")
    members = get.modules(adata, gene_symbols=gene_symbols, key=key).groupby("module", observed=True)
    curves = record["curves"]
    names = (curves["lineage"].astype(str) + ", " + curves["group"].astype(str)).str.strip(", ")
    colors = palette(adata, slots.lineage, names.unique())

    axes = panels(members.ngroups, ax, ncols=ncols)
    for index, (panel, (module, genes)) in enumerate(zip(axes, members, strict=True)):
        for name, curve in curves[curves["module"] == module].groupby(names):
            time, color = curve["pseudotime"], colors[name]
            panel.plot(time, curve["mean"], color=color, linewidth=1.4)
            panel.fill_between(time, curve["lower"], curve["upper"], color=color, alpha=0.22, linewidth=0)
        first = ", ".join(genes[gene_symbols or "marker"].iloc[:_NAMED])
        label(
            panel,
            x=time_label(record.params["pseudotime_key"]) if index + ncols >= len(axes) else None,
            y="standardised expression" if index % ncols == 0 else None,
            title=f"Module {module} (n = {len(genes):,})\n{first}",
        )
    same_limits(axes)
    if len(colors) > 1:
        legend(axes, ax, {name: Line2D([], [], color=color, linewidth=2) for name, color in colors.items()})
    return finish(axes, ax, show, save, "modules")
