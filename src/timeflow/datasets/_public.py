"""Public data, downloaded once and checked against its hash."""

from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pooch
import rdata
from anndata import AnnData
from scipy import sparse

from timeflow.io import read

_CACHE_VARIABLE = "TIMEFLOW_CACHE"
_DELOREAN_COMMIT = "f674d0739a670ab7846714f194ed84ef045b3dc7"
# The DeLorean paper hides the true hours by pooling them into four captures, 12 hours wide.
_CAPTURE_HOURS = 12


@dataclass(frozen=True)
class _Download:
    paper: str
    repository: str
    commit: str
    path: str
    sha256: str

    def fetch(self) -> Path:
        name = PurePosixPath(self.path).name
        url = f"https://raw.githubusercontent.com/{self.repository}/{self.commit}/{self.path}"
        cache = pooch.create(
            pooch.os_cache("timeflow"),
            base_url="",
            registry={name: self.sha256},
            urls={name: url},
            env=_CACHE_VARIABLE,
        )
        try:
            return Path(cache.fetch(name))
        except OSError as error:
            raise OSError(f"Could not download {url} ({error}). Put the file in {cache.abspath}.") from None


_THYMUS = _Download(
    "Setty et al. 2016, Nature Biotechnology 34:637",
    "ManuSetty/wishbone",
    "7023ce388de93925cbc99f884662b90825855da5",
    "data/sample_masscyt.fcs",
    "abc942fcee5d81a5f85c1f6e6ba53fb17ed10cd032119ca6f4b4a074cefe0afe",
)
_ARABIDOPSIS = _Download(
    "Windram et al. 2012, Plant Cell 24:3530",
    "JohnReid/DeLorean",
    _DELOREAN_COMMIT,
    "data/WindramDeLorean.rda",
    "834f8a571ecb781fcf7491f7a138b190b3cc62a21146aefe7db7ee1136c1cd0e",
)
_MOUSE_EMBRYO = _Download(
    "Guo et al. 2010, Developmental Cell 18:675",
    "JohnReid/DeLorean",
    _DELOREAN_COMMIT,
    "data/GuoDeLorean.rda",
    "ffed806ea15d57a237a1460df6c4e461ae7dc28dbd08b1e6d380c8b7eba5bbba",
)
_WORM_COUNTS, _WORM_CELLS, _WORM_GENES = (
    _Download(
        "Packer et al. 2019, Science 365:eaax1971",
        "cole-trapnell-lab/monocle3",
        "1336cc97d053d46322148947a3375e2beb2f8652",
        f"inst/extdata/worm_embryo/worm_embryo_{part}.rds",
        sha256,
    )
    for part, sha256 in {
        "expression_matrix": "79fef2d296a982a537ea925728b14e4b779bf162536d23f181fa6f711a5f198a",
        "coldata": "425ee0efdad1af38e18dee109e1a371b5ebefd85365abd5c81e6daa7b57fd6e3",
        "rowdata": "e93a2ff0f404b0b71a76e75b6c0c23d6deb5ddc196cca9fc333912a747b30950",
    }.items()
)


def thymus() -> AnnData:
    """Load T-cell development in the mouse thymus, by mass cytometry (Setty et al. 2016).

    The file comes from the authors' Wishbone repository. It is downloaded once, to the folder that
    ``TIMEFLOW_CACHE`` names or else to the user's cache folder.

    Returns
    -------
    25,000 cells × 13 markers, already transformed. The earliest cells are high in CD117.
    ``uns["source"]`` credits the data.

    Examples
    --------
    >>> adata = tf.datasets.thymus()  # doctest: +SKIP
    >>> tf.pp.scale(adata)  # doctest: +SKIP
    """
    adata = read(_THYMUS.fetch())
    adata.uns["source"] = asdict(_THYMUS)
    return adata


def arabidopsis(*, include_mock: bool = False) -> AnnData:
    """Load Arabidopsis leaves in the 48 hours after infection with Botrytis (Windram et al. 2012).

    The file comes from the DeLorean R package by John Reid, and is cached as :func:`thymus` is.

    Parameters
    ----------
    include_mock
        Whether to add the 24 mock-infected leaves to the 24 infected ones.

    Returns
    -------
    Leaves × 150 genes, as log microarray intensities that are not adjusted for cell size.
    ``obs["true_hour"]`` is when a leaf was taken, and ``obs["capture"]`` pools those hours into four
    times, as the DeLorean paper does. Also ``obs["condition"]``, ``var["tair_id"]`` and ``uns["source"]``.

    Examples
    --------
    >>> adata = tf.datasets.arabidopsis()  # doctest: +SKIP
    >>> tf.tl.delorean(adata, capture_key="capture")  # doctest: +SKIP
    """
    adata, cells, genes = _read_rda(_ARABIDOPSIS, "windram")
    hours = cells["obstime"].to_numpy()
    adata.obs["true_hour"] = hours
    adata.obs["capture"] = (np.ceil(hours / _CAPTURE_HOURS) - 0.5) * _CAPTURE_HOURS
    adata.obs["condition"] = _labels(cells["condition"])
    adata.var["tair_id"] = list(map(str, genes["TAIR9"]))
    return adata if include_mock else adata[adata.obs["condition"] == "Botrytis"].copy()


def mouse_embryo() -> AnnData:
    """Load single cells of mouse embryos from the 1-cell to the 64-cell stage (Guo et al. 2010).

    The file comes from the DeLorean R package by John Reid, and is cached as :func:`thymus` is.

    Returns
    -------
    440 cells × 48 genes, as log expression by qPCR, 0 meaning undetected. ``obs["stage"]`` is the
    embryo's number of cells, ``obs["capture"]`` its number of divisions, and ``obs["cell_type"]`` the
    source's label, where there is one. ``uns["source"]`` credits the data.

    Examples
    --------
    >>> adata = tf.datasets.mouse_embryo()  # doctest: +SKIP
    >>> tf.tl.delorean(adata, capture_key="capture")  # doctest: +SKIP
    """
    adata, cells, _ = _read_rda(_MOUSE_EMBRYO, "guo")
    stages = _labels(cells.sort_values("obstime")["capture"]).unique()
    adata.obs["stage"] = _labels(cells["capture"]).set_categories(list(stages), ordered=True)
    adata.obs["capture"] = cells["obstime"].to_numpy()
    adata.obs["cell_type"] = _labels(cells["cell.type"])
    return adata


def worm_embryo() -> AnnData:
    """Load the UMI counts of ciliated neurons as they form in the worm embryo (Packer et al. 2019).

    The files come from the Monocle 3 R package, and are cached as :func:`thymus` is.

    Returns
    -------
    1,805 cells × 10,000 genes, as sparse raw counts. ``obs`` has the authors' ``cell_type`` and
    ``embryo_time`` (their estimate, in minutes), the ``batch``, and its ``capture`` time in minutes, which is
    missing for embryos of mixed ages. Also ``var["wormbase_id"]`` and ``uns["source"]``.

    Examples
    --------
    >>> adata = tf.datasets.worm_embryo()  # doctest: +SKIP
    >>> sc.pp.normalize_total(adata)  # doctest: +SKIP
    """
    counts, cells, genes = map(_read_rds, (_WORM_COUNTS, _WORM_CELLS, _WORM_GENES))
    minutes = pd.Series(cells["time.point"]).astype(str).str.removesuffix("_minutes")
    obs = {
        "cell_type": _labels(cells["cell.type"]),
        "embryo_time": cells["embryo.time"],
        "batch": _labels(cells["batch"]),
        "capture": pd.to_numeric(minutes, errors="coerce").to_numpy(),
    }
    return AnnData(
        # R's genes × cells by column is cells × genes by row.
        sparse.csr_matrix((counts.x, counts.i, counts.p), counts.Dim[::-1], dtype=np.float32),
        pd.DataFrame(obs, index=list(map(str, cells["cell"]))),
        pd.DataFrame({"wormbase_id": list(map(str, genes["id"]))}, list(map(str, genes["gene_short_name"]))),
        uns={"source": asdict(_WORM_COUNTS)},
    )


def _read_rds(download: _Download) -> Any:
    """Read a sparse matrix as its slots, or a Bioconductor table as its columns."""
    classes = {"dgCMatrix": lambda slots, _: slots, "DFrame": lambda slots, _: slots.listData}
    return rdata.read_rds(download.fetch(), constructor_dict=rdata.conversion.DEFAULT_CLASS_MAP | classes)


def _read_rda(download: _Download, prefix: str) -> tuple[AnnData, pd.DataFrame, pd.DataFrame]:
    """Read the expression, and the tables of cells and genes in its order."""
    objects = rdata.read_rda(download.fetch(), default_encoding="ascii")
    table = objects[f"{prefix}.expr"].to_pandas().T.rename(index=str, columns=str)
    adata = AnnData(table.rename_axis(index=None, columns=None).astype(np.float32))
    adata.uns["source"] = asdict(download)
    cells = objects[f"{prefix}.cell.meta"].set_index("cell").loc[adata.obs_names]
    genes = objects[f"{prefix}.gene.meta"].set_index("gene").loc[adata.var_names]
    return adata, cells, genes


def _labels(column: pd.Series) -> pd.Categorical:
    return pd.Categorical([None if pd.isna(label) else str(label) for label in column])
