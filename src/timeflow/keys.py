"""The name of every AnnData slot that the package reads or writes."""

from dataclasses import dataclass
from typing import Any

TIMEFLOW = "timeflow"
DELOREAN = "delorean"

# Names that scanpy and readfcs gave.
SCANPY_ROOT = "iroot"
SCANPY_GRAPH = "neighbors"  # uns
COUNTS = "counts"  # layers
PCA = "X_pca"  # obsm
ALIGNED_PCA = "X_pca_aligned"  # obsm: those that a run corrected for batches, if it also ignores genes
READFCS_META = "meta"

# Written when files are read and preprocessed.
SAMPLE = "sample"  # obs
FILE = "timeflow_file"  # obs
CHANNEL = "channel"  # var
MARKER = "marker"  # var
SHORT_NAME = "short_name"  # var
ROLE = "role"  # var
FILES = "timeflow_files"  # uns
UNRECORDED = "timeflow_files_unrecorded"  # uns: the cells never had that record, and did not lose it
PREPROCESSING = "timeflow_pp"  # uns
UNALIGNED = "timeflow_unaligned"  # layers
ANCHOR = "timeflow_anchor"  # obs
BATCH = "batch"  # obs, as anndata and scanpy name it
GATE = "timeflow_gate"  # obs
GATES = "timeflow_gates"  # obsm
GATING = "timeflow_gating"  # uns
KEPT = "timeflow_kept"  # uns
LOST = "timeflow_lost"  # obs: how many of the events that cleaning removed look like each cell
QC = "timeflow_qc"  # obs: why each event is junk, if it is; uns: some events to draw
SCANPY_STEPS = "timeflow_scanpy_steps"  # uns: what the command line did to raw counts
CELL_SIZE = "cell_size"  # obs
WARNINGS = "timeflow_warnings"  # uns: those of the command that wrote a result
SUMMARY = "timeflow_summary"  # obsm and uns, where each row stands for a sample

REFERENCE = "reference"  # The name of a reference's samples as the controls of a comparison.
# In a folder of results.
REFERENCE_FILE, RESULT_FILE, RECIPE_FILE = "reference.tfref", "result.h5ad", "recipe.toml"
ALL_CELLS, UNPLACED = "all cells", "no pseudotime"  # Among the lineages of a comparison.
SHARED = "shared"  # The lineage label of cells before their last branch point.


class _Slot:
    """An attribute whose value is its owner's prefix followed by its own name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, keys: Any, owner: Any) -> str:
        return f"{(keys or owner).prefix}_{self._name}"


@dataclass(frozen=True)
class Keys:
    """Slots of the TimeFlow tools: ``Keys("run").tree`` is ``"run_tree"``. Settings go to ``uns[prefix]``."""

    prefix: str = TIMEFLOW

    log_density = _Slot()  # obs
    density = _Slot()  # uns

    pseudotime = _Slot()  # obs
    pseudotime_sd = _Slot()  # obs
    path_length = _Slot()  # obs
    ordering = _Slot()  # obs: which ordering or reference a cell's time is from
    bridged = _Slot()  # obs
    origin = _Slot()  # obs
    states = _Slot()  # obsm: the small clusters that the forest joins, and the arms of converging roots
    ignored = _Slot()  # var
    space = _Slot()  # obsm: the coordinates without the ignored genes
    milestones = _Slot()  # obsm
    unguided = _Slot()  # obsm: the times before any guides
    distances = _Slot()  # obsp
    connectivities = _Slot()  # obsp
    weights = _Slot()  # obsp
    tree = _Slot()  # obsp

    lineage = _Slot()  # obs
    weakly_attached = _Slot()  # obs
    doubted = _Slot()  # obs
    fate_entropy = _Slot()  # obs
    fate_probabilities = _Slot()  # obsm
    branch_masks = _Slot()  # obsm
    guides = _Slot()  # obsm
    lineages = _Slot()  # uns

    map = _Slot()  # obsm and uns
    trends = _Slot()  # varm and uns
    drivers = _Slot()  # uns
    module = _Slot()  # var
    modules = _Slot()  # uns
    novelty = _Slot()  # obs
    novel = _Slot()  # obs
    foreign = _Slot()  # obs
    markers = _Slot()  # layers
    projection = _Slot()  # uns
    compare = _Slot()  # uns

    @classmethod
    def of_pseudotime(cls, key: str) -> "Keys":
        """Give the slots that share the prefix of a pseudotime, such as ``"palantir_pseudotime"``."""
        return cls(key.removesuffix("_pseudotime"))

    @property
    def along_pseudotime(self) -> list[tuple[str, str]]:
        """The slots of cells that mean nothing beside another pseudotime."""
        columns = [
            self.lineage,
            self.weakly_attached,
            self.doubted,
            self.fate_entropy,
            self.novelty,
            self.novel,
            self.foreign,
        ]
        return [
            *(("obs", key) for key in columns),
            ("obsm", self.fate_probabilities),
            ("obsm", self.branch_masks),
        ]

    def curves(self, lineage: str, group: str) -> str:
        """Name the ``varm`` slot for the trends of a lineage and a group. Either may be ``""``."""
        return "_".join(filter(None, (self.trends, storable(lineage), storable(group))))


@dataclass(frozen=True)
class DeLoreanKeys:
    """Slots of DeLorean. The grid, settings and diagnostics go to ``uns[prefix]``."""

    prefix: str = DELOREAN

    pseudotime = _Slot()  # obs
    pseudotime_sd = _Slot()  # obs
    pseudotime_lower = _Slot()  # obs
    pseudotime_upper = _Slot()  # obs
    pseudotime_best = _Slot()  # obs
    capture = _Slot()  # obs
    cell_size = _Slot()  # obs
    misfit = _Slot()  # obs
    rhat = _Slot()  # obs
    ess = _Slot()  # obs
    draws = _Slot()  # obsm
    fitted = _Slot()  # var
    psi = _Slot()  # var
    omega = _Slot()  # var
    peak = _Slot()  # var
    profile = _Slot()  # varm
    profile_sd = _Slot()  # varm
    lineage_profiles = _Slot()  # varm
    lineage_profiles_sd = _Slot()  # varm

    @property
    def summary(self) -> list[str]:
        """The ``obs`` columns of the posterior mean, standard deviation and interval."""
        return [self.pseudotime, self.pseudotime_sd, self.pseudotime_lower, self.pseudotime_upper]


PSEUDOTIME = Keys().pseudotime


def colors(key: str) -> str:
    """Name the ``uns`` slot in which scanpy keeps the palette of an ``obs`` column."""
    return f"{key}_colors"


def errors(key: str) -> str:
    """Name the ``varm`` slot with the standard errors of some curves."""
    return f"{key}_se"


def is_branch_masks(key: object) -> bool:
    """Tell whether an ``obsm`` slot says which lineages pass each cell, whatever its prefix."""
    return str(key).endswith(Keys("").branch_masks)


def storable(name: str) -> str:
    """Make a name fit for a key or a column: h5ad reads a slash as a path, and zarr a backslash too."""
    if not name.strip("."):
        return "_" * len(name)
    return name.replace("/", "_").replace("\\", "_")


def checksums(result: str) -> str:
    """Name the ``obsm`` slot with a checksum of each cell's input to the result in ``uns[result]``."""
    return f"{result}_checksums"
