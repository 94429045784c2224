"""Flag and remove the events that are not single, live cells."""

from collections.abc import Iterable, Mapping

from anndata import AnnData

from timeflow import keys
from timeflow.cytometry.cleaning.step import STEP, Clean, choices
from timeflow.data.doubts import Doubt
from timeflow.data.provenance import same_record, steps_done
from timeflow.data.steps import Draft, skip
from timeflow.progress import logged


def clean(
    adata: AnnData,
    *,
    checks: Iterable[str] | None = None,
    cuts: Mapping[str, float] | None = None,
    remove: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Remove unstable flow, beads, margin events, dead cells, debris and doublets.

    The checks read the channels that the files have: time, scatter, DNA, event length, a viability dye and
    the beads' metals. They learn their cuts from all files together. A file gets another cut only if its
    events clearly call for one, and a doubt then names it. Only what is clearly junk goes, so a clean file
    stays whole, and so do data without such channels. Viability is judged on compensated values, with the
    file's own matrix. To use another, run :func:`compensate` first.

    Parameters
    ----------
    adata
        Events from :func:`timeflow.read`, best before gating and :func:`scale`.
    checks
        The reasons to look for, such as ``["debris", "doublet"]``. By default all six.
    cuts
        Levels in the instrument's units that replace the learned ones, such as ``{"FSC-A": 30000}``: the
        least forward scatter or a mass cytometer's least DNA, the greatest compensated signal of the
        viability dye, and the greatest width of a pulse or length of an event.
    remove
        Whether to drop the junk, or only to flag it. A later call can still drop what was flagged.
    copy
        Return a changed copy, and leave `adata` as it is.

    Returns
    -------
    ``None``, or the copy, with:

    ``obs["timeflow_qc"]``
        ``"pass"``, or the first of these reasons that holds: ``"unstable flow"``, ``"bead"``, ``"margin"``,
        ``"dead"``, ``"debris"`` and ``"doublet"``.
    ``obs["timeflow_lost"]``
        If junk was removed, how many of those events look like each cell. It is estimated from a sample, so
        only sums over many cells mean something.
    ``uns["timeflow_pp"]["clean"]``
        Any ``checks`` and ``cuts`` that were given, what was ``learned``, and the counts of the ``files``.
        See :func:`timeflow.get.cuts` and :func:`timeflow.get.cleaning`.
    ``uns["timeflow_qc"]``
        A sample of each file's events, junk included, for :func:`timeflow.pl.qc`.

    Examples
    --------
    >>> import anndata, numpy, pandas
    >>> events = numpy.random.default_rng(0).lognormal([11, 5, 8], 0.2, (1_000, 3))
    >>> events[:100, 1] *= 100
    >>> adata = anndata.AnnData(events, var=pandas.DataFrame(index=["FSC-A", "Live/Dead", "CD3"]))
    >>> tf.pp.clean(adata)
    >>> adata.n_obs
    900
    """
    given = choices(checks, cuts)
    done = steps_done(adata).get(STEP) if keys.QC in adata.obs else None
    if done and not all(same_record(choice, done.get(name)) for name, choice in given.items()):
        if done["remove"]:
            raise ValueError("The junk is removed already. Read the files again to use other checks or cuts.")
        done = None
    if done and (done["remove"] or not remove):
        return skip(adata, "The events are cleaned already.", copy)
    with logged("clean"):
        draft = Draft(adata)
        if done:
            noted = done.get("doubts", {})
            draft.doubts += map(Doubt, noted.get("kind", []), noted.get("message", []))
            step = Clean(done | {"remove": True}, adata.obs[keys.QC].array, adata.uns.get(keys.QC, {}))
        else:
            step = Clean.fit(draft, {"remove": remove} | given)
        if not draft.apply(step).kept.any():
            raise ValueError("Every event is junk. To see why, pass remove=False and look at tf.pl.qc.")
        return draft.commit(copy)
