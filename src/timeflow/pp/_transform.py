"""Bring intensities to a scale on which distances between cells mean something."""

from typing import Any, Literal

from anndata import AnnData

from timeflow.cytometry.scaling import PerMarker, Transform
from timeflow.data.provenance import steps_done
from timeflow.data.steps import Draft, skip
from timeflow.progress import logged


def transform(
    adata: AnnData,
    method: Literal["logicle", "arcsinh"] | None = None,
    *,
    cofactor: PerMarker = None,
    t: PerMarker = None,
    w: PerMarker = None,
    m: PerMarker = None,
    a: PerMarker = None,
    scale: Literal["linear", "transformed"] | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Apply the logicle or arcsinh transform to each marker.

    All files get the same parameters. Scatter and time, if they are in ``X``, stay linear. Nothing is
    transformed twice: markers that are transformed already are left as they are, and so is `adata` on a
    second call. Giving a method or parameters is an error if that leaves nothing to do.

    Each parameter is a number, or a mapping from some markers to numbers.

    Parameters
    ----------
    adata
        Compensated intensities, from :func:`timeflow.read`, readfcs or pytometry.
    method
        By default logicle, but arcsinh for mass cytometry or if a panel table gave cofactors.
    cofactor
        Of ``arcsinh(x / cofactor)``. By default the panel table's, or else 5 for mass cytometry
        and 150 for flow cytometry.
    t
        Logicle's top of scale, which maps to 1. By default the instrument's range.
    w
        Logicle's linear width, in decades. By default it fits each marker's negative values.
    m
        Logicle's decades. By default 4.5, and more for a range above 262,144.
    a
        Logicle's additional negative decades. By default 0.
    scale
        Whether the values are ``"linear"`` or ``"transformed"`` now. It overrules what was recorded
        or can be told from the values.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    Replaces ``X``, and writes the method and each marker's parameters to ``uns["timeflow_pp"]["transform"]``.

    Examples
    --------
    >>> import anndata, pandas
    >>> adata = anndata.AnnData(pandas.DataFrame({"CD3": [9000.0], "CD4": [900.0]}, index=["cell"]))
    >>> tf.pp.transform(adata, cofactor={"CD3": 3000, "CD4": 300})
    >>> adata.X.astype(float).round(2).tolist()
    [[1.82, 1.82]]
    """
    given = {"cofactor": cofactor, "t": t, "w": w, "m": m, "a": a}
    given = {name: value for name, value in given.items() if value is not None}
    method = _implied_method(method, set(given))
    done = steps_done(adata)
    left_alone = done.get("transform", {}).get("method") == "none"
    if "scale" in done or ("transform" in done and not left_alone):
        if method is not None:
            raise ValueError("The values are transformed already. Read the files again to do it differently.")
        return skip(adata, "The values are transformed already.", copy)

    with logged("transform"):
        draft = Draft(adata)
        return draft.apply(Transform.fit(draft, method, given, scale)).commit(copy)


def _implied_method(method: str | None, given: set[str]) -> Any:
    if method not in (None, "logicle", "arcsinh"):
        raise ValueError(f'method must be "logicle" or "arcsinh", not {method!r}.')
    implied = {"arcsinh" if name == "cofactor" else "logicle" for name in given} | ({method} - {None})
    if len(implied) > 1:
        raise ValueError("cofactor belongs to arcsinh, and t, w, m and a to logicle. Choose one method.")
    return next(iter(implied), None)
