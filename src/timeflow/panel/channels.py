"""A cytometer's channels, and the kinds of thing that they measure."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

MARKER = "marker"
SCATTER = "scatter"
TIME = "time"
COUNTER = "event counter"
PULSE = "pulse shape"
DNA = "DNA"
VIABILITY = "viability"
BEADS = "beads or barcode"
UNSTAINED = "unstained"
UNCOMPENSATED = "uncompensated copy"
DUPLICATE = "duplicate"
RAW = "raw detector"
UNUSED = "unused"
INSTRUMENT = "instrument data"
IMAGE = "image feature"
LABEL = "label"

# The kinds whose values are amounts of a dye or metal. Only these are transformed.
SIGNALS = frozenset({MARKER, DNA, VIABILITY, BEADS, UNSTAINED, UNCOMPENSATED, DUPLICATE, RAW, UNUSED})
KINDS = SIGNALS | {SCATTER, TIME, COUNTER, PULSE, INSTRUMENT, IMAGE, LABEL}

_COMPENSATED = re.compile(r"(?:FJ)?Comp[-_. ](.+)|<(.+)>|\*(.+)|(.+)-Compensated", re.IGNORECASE)


@dataclass(frozen=True)
class Channel:
    """One column of a file."""

    detector: str
    name: str
    kind: str
    compensated: bool = False
    evidence: str = field(default="", compare=False)  # for the kind
    scale: str = field(default="", compare=False)  # of a signal, as it was read; blank for its file's
    top: float = field(default=0.0, compare=False)  # of its range, in the units of its values; 0 if unknown
    cofactor: float = field(default=0.0, compare=False)  # from a panel table; 0 if there is none


def split_header(header: str) -> tuple[str, str]:
    """Split FlowJo's ``Comp-PE-A :: CD14`` and OMIQ's ``PE-A___CD14`` into detector and stain."""
    detector, _, stain = header.partition("::" if "::" in header else "___")
    return detector.strip(), stain.strip()


def without_compensation_mark(detector: str) -> str:
    """Undo what FlowJo, flowCore, the Influx and Sony's software do to the name of a compensated channel."""
    marked = _COMPENSATED.fullmatch(detector)
    return next(filter(None, marked.groups())) if marked else detector


def spelling_key(name: str) -> str:
    """Reduce a name to what stays the same when people retype it: ``HLA-DR`` equals ``hla_dr``."""
    return re.sub(r"[\s_./-]", "", name).casefold()


def only_match(wanted: str, spellings: Sequence[Callable[[str], str]], *lists: Sequence[str]) -> int | None:
    """Find a name by the strictest of the `spellings`, and in the first of the `lists`, that has it once."""
    for spell, names in product(spellings, lists):
        if (spelled := list(map(spell, names))).count(key := spell(wanted)) == 1:
            return spelled.index(key)
    return None
