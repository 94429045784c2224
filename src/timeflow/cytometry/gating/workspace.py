"""Give each file its gates and its matrix from a FlowJo workspace, or its gates from a Gating-ML file."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from timeflow.cytometry.files.sources import composed
from timeflow.cytometry.gating import flowjo, gating_ml, markup
from timeflow.cytometry.gating.flowjo import Sample
from timeflow.cytometry.gating.tree import GatePath, Gates
from timeflow.cytometry.spillover import as_keyword, same_spillover
from timeflow.data.provenance import FileRecord, name_digest
from timeflow.panel.matching import suggest
from timeflow.progress import logger

_STOP_COUNTS = 100  # Acquisition is often stopped at a multiple of this, so such a count names no file.


@dataclass(frozen=True)
class SampleGates:
    """The gates for one file."""

    gates: Gates
    source: Sample | Element
    """What holds them: a workspace's sample, or all of a Gating-ML file."""
    matrix: Element | None = None
    """The workspace's matrix for this file."""
    counts: dict[GatePath, int] = field(default_factory=dict)
    """What FlowJo counted in this very file."""
    clock_rate: float = 1.0
    """The seconds on the gates' time axis for each second of the file."""

    def as_template(self, *, with_matrix: bool) -> str:
        """Write the gates for new files. Without the matrix, compensated axes get that of each new file."""
        if isinstance(self.source, Element):
            root = gating_ml.without_notes(self.source)
        else:
            root = self.source.without_notes(with_matrix=with_matrix or not _is_marked(self.source.matrix))
        return ElementTree.tostring(root, encoding="unicode")


def read_gates(
    path: Path, text: str | None, files: list[FileRecord], template: str | None
) -> Iterator[SampleGates]:
    """Give each file its own gates from a workspace, or those of the sample `template`, or of Gating-ML.

    The `text` of :meth:`SampleGates.as_template` takes the place of the file, which only names the gates.
    """
    if text is None and not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Name a workspace, or give conditions as keep=.")
    try:
        import flowkit  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Reading gates needs FlowKit, which is the extra 'gates'. In timeflow's folder, run "
            'pip install ".[gates]". Thresholds such as "CD45 > 1000" work without it.'
        ) from error
    root = markup.read_xml(path, text)
    if root.tag == "Gating-ML":
        if template is not None:
            raise ValueError(f"{path.name} has one set of gates for all files, so leave out template=.")
        yield from [SampleGates(gating_ml.read_gating_ml(root), root)] * len(files)
    elif text is not None:
        sample = Sample(root)
        yield from (_from_template(sample, None, file, sample.matrix) for file in files)
    elif template is None:
        for own in _Samples(root, path).of_all(files):
            yield SampleGates(
                own.gates(own.matrix, own_clock=True), own, own.matrix, own.counts, own.clock_rate
            )
    else:
        samples = _Samples(root, path)
        sample = samples.only(samples.named(template), f"template={template!r}")
        is_shared = not _is_acquired(sample.matrix, files)
        for file, found in zip(files, samples.of(files), strict=True):
            matrix = sample.matrix if is_shared or not file.spillover else None
            yield _from_template(sample, found if isinstance(found, Sample) else None, file, matrix)


def _from_template(
    sample: Sample, own: Sample | None, file: FileRecord, matrix: Element | None
) -> SampleGates:
    """Copy gates as FlowJo does: a file keeps its `own` sample's matrix, and its clock is stretched alike."""
    matrix = matrix if own is None or own.matrix is None else own.matrix
    rate = (own or sample).clock_rate
    if own is None and rate != 1:
        rate = file.clock_rate or rate
    counts = sample.counts if own is sample else {}
    return SampleGates(sample.gates(matrix, own_clock=own is sample), sample, matrix, counts, rate)


def _is_marked(matrix: Element | None) -> bool:
    """Tell whether the names of the gates' axes say by themselves which are compensated."""
    return matrix is None or (matrix.get("prefix"), matrix.get("suffix", "")) == ("Comp-", "")


def _is_acquired(matrix: Element | None, files: list[FileRecord]) -> bool:
    """Tell whether a matrix only repeats what the cytometer wrote in one file."""
    if matrix is None or not _is_marked(matrix):
        return False
    text = keyword_of(matrix)
    return matrix.get("name") == "Acquisition-defined" or any(same_spillover(text, f.acquired) for f in files)


def keyword_of(matrix: Element | None) -> str:
    """Write a workspace's matrix as ``$SPILLOVER``. Blank if there is none, or if it is not square."""
    found = "" if matrix is None else markup.or_fault(flowjo.spectra, matrix)
    if isinstance(found, str) or sorted(found.dyes) != sorted(found.detectors):
        return ""
    return as_keyword(found.detectors, found.matrix[[found.dyes.index(name) for name in found.detectors]])


def read_matrices(path: Path, files: list[FileRecord] | None = None) -> list[str]:
    """Give the one matrix of a workspace or an ``.mtx`` file as ``$SPILLOVER``, or that of each file."""
    root = markup.read_xml(path)
    matrices = root.findall("SampleList/Sample/spilloverMatrix") or list(root.iter("spilloverMatrix"))
    texts = {matrix: keyword_of(matrix) for matrix in matrices}
    if not texts:
        raise ValueError(f"{path.name} has no spillover matrix. Leave it out to use each file's own.")
    if len(set(texts.values())) == 1:
        used = matrices[:1] * len(files or [None])
    elif files is None:
        raise ValueError(
            f"{path.name} has several matrices. Give it to tf.pp.compensate, or export one as .mtx."
        )
    else:
        samples = _Samples(root, path, "Export one of its matrices as .mtx to use it for all files.").of_all(
            files
        )
        if lacking := [sample.name for sample in samples if sample.matrix is None]:
            raise ValueError(f"{path.name} has no matrix for {lacking[0]}. Apply one to it in FlowJo.")
        used = [sample.matrix for sample in samples if sample.matrix is not None]
    if not all(texts[matrix] for matrix in used):
        raise ValueError(
            f"The matrix of {path.name} is damaged or spectral. Export the files compensated from FlowJo."
        )
    return [texts[matrix] for matrix in used]


class _Samples:
    """Finds a workspace's samples by their files' names and folders, or else by the names in FlowJo."""

    def __init__(
        self,
        root: Element,
        path: Path,
        cure: str = "To give all files the gates of one sample, name it with template=.",
    ) -> None:
        version = root.get("flowJoVersion", "").partition(".")[0]
        if root.tag != "Workspace" or not version.isdecimal() or int(version) < 10:
            raise ValueError(f"The gates of {path.name} cannot be read. {markup.SAVE_AGAIN}")
        self._path, self._cure = path, cure
        self._all = list(map(Sample, root.iterfind("SampleList/Sample[SampleNode]")))
        self._by_file, self._by_name = defaultdict(list), defaultdict(list)
        for sample in self._all:
            self._by_file[_parts(unquote(sample.uri))[0]].append(sample)
            self._by_name[_parts(sample.name)[0]].append(sample)

    def named(self, path: str) -> list[Sample]:
        """List the samples with this name that share the most folders with it."""
        name = _parts(path)[0]
        found = self._by_file.get(name) or self._by_name.get(name, [])
        best = max((_likeness(sample, path) for sample in found), default=0)
        return [sample for sample in found if _likeness(sample, path) == best]

    def only(self, found: list[Sample], wanted: str) -> Sample:
        """Refuse none, and several."""
        if len(found) > 1:
            places = ["/".join(PureWindowsPath(unquote(sample.uri)).parts[-2:]) for sample in found[:5]]
            raise ValueError(
                f"{self._path.name} has {len(found)} samples for {wanted}: {places}. Name the folders "
                "as they are named there, or rename or delete samples in FlowJo."
            )
        if not found:
            choices = suggest(wanted, (sample.name for sample in self._all))
            raise ValueError(f"{self._path.name} has no sample for {wanted}. {self._cure} {choices}")
        return found[0]

    def of(self, files: list[FileRecord]) -> list[Sample | ValueError]:
        """Find each file's sample by its name, or say why it has none. A sample goes to the likest file."""
        found: list[Sample | ValueError] = []
        best: dict[Sample | ValueError, int] = defaultdict(int)
        for file in files:
            try:
                found.append(sample := self._own(file))
                best[sample] = max(best[sample], _likeness(sample, _whereabouts(file)))
            except ValueError as error:
                found.append(error)
        return [
            ValueError(f"{self._path.name} has no sample for {file.path or file.name}. {self._cure}")
            if isinstance(own, Sample) and _likeness(own, _whereabouts(file)) < best[own]
            else own
            for file, own in zip(files, found, strict=True)
        ]

    def of_all(self, files: list[FileRecord]) -> list[Sample]:
        """Find each file's sample, also if the file was renamed."""
        found = self.of(files)
        spare = [sample for sample in self._all if sample not in found]
        samples = []
        for file, own in zip(files, found, strict=True):
            renamed = (
                None if isinstance(own, Sample) or self.named(_whereabouts(file)) else _renamed(file, spare)
            )
            if renamed:
                spare.remove(renamed)
            sample = renamed or own
            if isinstance(sample, ValueError):
                raise sample
            samples.append(sample)
        return samples

    def _own(self, file: FileRecord) -> Sample:
        name = PureWindowsPath(file.path).name or file.name
        named = self.named(_whereabouts(file)) or self.named(file.name)
        found = [sample for sample in named if _events(sample) in ("", str(file.events))]
        if named and not found:
            raise ValueError(
                f"{name} has {file.events:,} events, but the sample of that name in {self._path.name} has "
                f"{_events(named[0])}. {self._cure}"
            )
        return self.only(found, name)


def _renamed(file: FileRecord, samples: list[Sample]) -> Sample | None:
    """Find the one sample with as many events, and with the same ``$FIL`` unless that count says enough."""
    same_size = [sample for sample in samples if _events(sample) == str(file.events)]
    found = [
        own for own in same_size if file.origin and name_digest(own.keywords.get("$FIL", "")) == file.origin
    ]
    if len(found := found or (same_size if file.events % _STOP_COUNTS else [])) != 1:
        return None
    logger.warning("Taking %s for %s, which has as many events.", file.name, found[0].name)
    return found[0]


def _events(sample: Sample) -> str:
    return sample.keywords.get("$TOT", "").lstrip("0")


def _whereabouts(file: FileRecord) -> str:
    path = Path(file.path)
    return os.path.normpath(path.absolute()) if path.is_file() else file.path or file.name


def _parts(path: str) -> list[str]:
    """List a file's name without ``.fcs``, and then its folders, however a system spells them."""
    parts = PureWindowsPath(composed(path).casefold().removeprefix("file:").removesuffix(".fcs")).parts
    return list(reversed(parts)) or [""]


def _likeness(sample: Sample, path: str) -> int:
    pairs = zip(_parts(unquote(sample.uri)), _parts(path), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
