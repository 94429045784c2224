"""Read the gates of a FlowJo workspace or a Gating-ML file, with FlowKit."""

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from timeflow import keys
from timeflow.cytometry.gating.tree import GatePath
from timeflow.data.provenance import FileRecord
from timeflow.panel.matching import suggest
from timeflow.progress import logger

TEMPLATE = "template"
MAX_BYTES = 500_000_000
_DATA_TYPES = "{http://www.isac-net.org/std/Gating-ML/v2.0/datatypes}"
_GATING = "{http://www.isac-net.org/std/Gating-ML/v2.0/gating}"
_POPULATIONS = ("Population", "AndNode", "OrNode", "NotNode")
_STOP_COUNTS = 100  # Acquisition is often stopped at a multiple of this, so such a count names no file.


@dataclass(frozen=True)
class SampleGates:
    """The gates for one file, as a FlowKit `strategy`."""

    strategy: Any
    element: Any
    """The XML that holds them: a workspace's sample, or all of a Gating-ML file."""
    counts: dict[GatePath, int] = field(default_factory=dict)
    """What FlowJo counted in this very file."""
    titles: dict[str, str] = field(default_factory=dict)
    """The names of gates that are known by a code."""
    clock_rate: float = 1.0
    """The seconds on the gates' time axis for each second of the file."""


def read_gates(
    path: Path, text: str | None, files: list[FileRecord], template: str | None
) -> Iterator[SampleGates]:
    """Give each file its own gates from a workspace, or those of the sample `template`, or of Gating-ML.

    The `text` of :func:`as_template` takes the place of the file, which then only names the gates.
    """
    root = _parse(path, text)
    if root.tag != "Workspace":
        if template is not None and text is None:
            raise ValueError(f"{path.name} has one set of gates for all files, so leave out template=.")
        yield from [_gating_ml(root, path)] * len(files)
    elif template is not None:
        sample = _only(_named(root, {template}), root, path, f"template={template!r}")
        yield from [SampleGates(_flowjo(sample, path), sample)] * len(files)
    else:
        for sample in [_own_sample(root, file, path) for file in files]:
            yield SampleGates(_flowjo(sample, path), sample, _counts(sample), clock_rate=_clock_rate(sample))


def as_template(gates: SampleGates, file: FileRecord) -> str:
    """Write the gates of a file for new files, without the keywords and folders, which may name a patient."""
    from lxml import etree

    if gates.element.tag != "Sample":
        root = copy.deepcopy(gates.element)
        for info in root.findall(f".//{_DATA_TYPES}custom_info"):
            for part in info.xpath("*[not(self::cytobank)] | cytobank/*[not(self::name)]"):
                part.getparent().remove(part)
            info.text = None
        return etree.tostring(root, encoding="unicode")
    root, sample = _alone(gates.element)
    etree.strip_elements(root, "Keyword", "Graph")
    sample.find("DataSet").attrib.clear()
    sample.find("SampleNode").attrib.update({"name": TEMPLATE, "annotation": ""})
    # Without the file's own matrix, the axes that are marked as compensated get that of each new file.
    for matrix in sample.findall("{*}spilloverMatrix[@prefix='Comp-']"):
        shares = list(map(float, matrix.xpath(".//@*[local-name() = 'value']")))
        own = np.array(file.spillover.split(",")[-len(shares) :])
        with suppress(ValueError):  # The file has no matrix of that size.
            if np.allclose(shares, own.astype(float), atol=1e-4):
                sample.remove(matrix)
    return etree.tostring(root, encoding="unicode")


def _alone(sample: Any) -> tuple[Any, Any]:
    """Copy a sample into a workspace of its own. Give that, and the copy."""
    root = sample.getroottree().getroot()
    workspace = root.makeelement(root.tag, {"flowJoVersion": root.get("flowJoVersion", "")}, root.nsmap)
    workspace.extend(root.makeelement(tag) for tag in ("Groups", "SampleList"))
    workspace[1].append(sample := copy.deepcopy(sample))
    return workspace, sample


def _parse(path: Path, text: str | None) -> Any:
    if text is None and not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Name a workspace, or give conditions as keep=.")
    try:
        import flowkit  # noqa: F401
        from lxml import etree
    except ImportError as error:
        raise ImportError(
            "Reading gates needs FlowKit, which is the extra 'gates'. In timeflow's folder, run "
            'pip install ".[gates]". Thresholds such as "CD45 > 1000" work without it.'
        ) from error
    if text is None and (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{path.name} has {size:,} bytes, and gates may have {MAX_BYTES:,}. Save fewer samples."
        )
    with path.open("rb") if text is None else io.BytesIO(text.encode()) as file, _blaming(path):
        return etree.parse(file, etree.XMLParser(resolve_entities=False, remove_comments=True)).getroot()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    # FlowKit meets what it does not expect with any kind of error.
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The gates of {path.name} cannot be read: {str(error).rstrip('.')}. "
            "Save them as a FlowJo 10 workspace (.wsp) or as Gating-ML 2.0."
        ) from error


def _as_file(root: Any) -> io.BytesIO:
    from lxml import etree

    return io.BytesIO(etree.tostring(root))


def _gating_ml(root: Any, path: Path) -> SampleGates:
    import flowkit

    with _blaming(path):
        if root.xpath("//@*[local-name() = 'matrix-inverted-already'][. = 'true' or . = '1']"):
            raise NotImplementedError("its spillover matrix is stored inverted")
        strategy = flowkit.parse_gating_xml(_as_file(root))
    # Cytobank writes each shape, and after them each population, under a code. A population keeps the name.
    named = ((gate.findtext(f"{_DATA_TYPES}custom_info/cytobank/name"), gate) for gate in root)
    codes = {name: gate.get(f"{_GATING}id") for name, gate in named if name}
    return SampleGates(strategy, root, titles={code: name for name, code in codes.items()})


def _flowjo(sample: Any, path: Path) -> Any:
    """Parse one sample alone. That is quick, and tells apart samples that have the same name."""
    import flowkit

    workspace, sample = _alone(sample)
    # FlowKit reads a slash in a name as a step in the tree.
    paths = {population: _path(population) for population in sample.iter(*_POPULATIONS)}
    spelled = {"/".join(path): "/".join(map(keys.storable, path)) for path in paths.values()}
    for population, (*_, name) in paths.items():
        population.set("name", keys.storable(name))
    for dependent in sample.iter("Dependent"):
        dependent.set("name", spelled.get(dependent.get("name"), ""))
    # It would also drop the prefix, and so compensate "PE-A" and give "Comp-PE-A" the axis of "PE-A".
    for matrix in sample.iterfind("{*}spilloverMatrix"):
        prefix, suffix = matrix.get("prefix", ""), matrix.get("suffix", "")
        matrix.attrib.update({"prefix": "", "suffix": ""})
        for element in matrix.iterfind(f".//{_DATA_TYPES}parameter"):
            element.set(f"{_DATA_TYPES}name", prefix + element.get(f"{_DATA_TYPES}name", "") + suffix)
        for element in matrix.iterfind(".//{*}coefficient"):
            element.set(
                f"{_DATA_TYPES}parameter", prefix + element.get(f"{_DATA_TYPES}parameter", "") + suffix
            )
    with _blaming(path):
        (parsed,) = flowkit.parse_wsp(_as_file(workspace))["samples"].values()
    if compensation := parsed["compensation"]:
        # From here on it is as in Gating-ML, where a gate names the dye and the matrix names its detector.
        matrix = compensation["matrix"]
        matrix.fluorochromes = compensation["detectors"]
        matrix.detectors = [name.removeprefix(prefix).removesuffix(suffix) for name in matrix.detectors]
    return parsed["gating_strategy"]


def _own_sample(root: Any, file: FileRecord, path: Path) -> Any:
    name = PureWindowsPath(file.path).name or file.name
    named = _named(root, {name, file.name})
    same_size = [sample for sample in _samples(root) if _keyword(sample, "$TOT") == str(file.events)]
    found = [sample for sample in named if sample in same_size or _keyword(sample, "$TOT") is None]
    if named and not found:
        raise ValueError(
            f"{name} has {file.events:,} events, but the sample of that name in {path.name} has "
            f"{_keyword(named[0], '$TOT')}. To apply its gates, pass template={_name(named[0])!r}."
        )
    if not named and len(same_size) == 1 and file.events % _STOP_COUNTS:
        logger.warning("Taking %s for %s, which has as many events.", name, _name(same_size[0]))
        return same_size[0]
    return _only(found, root, path, name)


def _only(found: list[Any], root: Any, path: Path, wanted: str) -> Any:
    if len(found) > 1:
        raise ValueError(
            f"{path.name} has {len(found)} samples for {wanted}. Rename or delete one in FlowJo."
        )
    if not found:
        raise ValueError(
            f"{path.name} has no sample for {wanted}. To give all files the gates of one sample, "
            f"name it with template=. {suggest(wanted, map(_name, _samples(root)))}"
        )
    return found[0]


def _samples(root: Any) -> list[Any]:
    return root.findall("SampleList/Sample[SampleNode]")


def _named(root: Any, names: set[str]) -> list[Any]:
    """Find samples by their files' names, or else by the names that FlowJo shows, which may be keywords."""
    stems = {name.casefold().removesuffix(".fcs") for name in names}
    for name_of in (_file_name, _name):
        if found := [own for own in _samples(root) if name_of(own).casefold().removesuffix(".fcs") in stems]:
            return found
    return []


def _name(sample: Any) -> str:
    return sample.find("SampleNode").get("name", "")


def _file_name(sample: Any) -> str:
    return PureWindowsPath(unquote(sample.xpath("string(DataSet/@uri)")).removeprefix("file:")).name


def _keyword(sample: Any, name: str) -> str | None:
    return (
        sample.xpath("string(Keywords/Keyword[@name = $name]/@value)", name=name).strip().lstrip("0") or None
    )


def _path(population: Any) -> GatePath:
    return tuple(each.get("name", "") for each in [population, *population.iterancestors(*_POPULATIONS)])[
        ::-1
    ]


def _counts(sample: Any) -> dict[GatePath, int]:
    counted = (each for each in sample.iter(*_POPULATIONS) if each.get("count", "").isdigit())
    return {tuple(map(keys.storable, _path(each))): int(each.get("count")) for each in counted}


def _clock_rate(sample: Any) -> float:
    """FlowJo stretches the clock to run from ``$BTIM`` to ``$ETIM``, and stores its seconds per tick."""
    gain = sample.xpath("string(Transformations/*[translate(*/@*, 'TIME', 'time') = 'time']/@gain)")
    return 1.0 if float(gain or 1) == 1 else float(gain) / float(_keyword(sample, "$TIMESTEP") or 1)
