"""Tell from their names what a cytometer's channels measure."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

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
LABEL = "label"

# The kinds whose values are amounts of a dye or metal. Only these are transformed.
SIGNALS = frozenset({MARKER, DNA, VIABILITY, BEADS, UNSTAINED, UNCOMPENSATED})

# Each pattern must match a whole name, after `_words` has made it lower case and spaced its words.
_KINDS = {
    SCATTER: r"(\w+ )?([vbr]?ssc|fsc|bsc)\d*( .*)?|(fs|ss)( \w+)*|(forward|side|back) ?scatter.*",
    TIME: r"time( \d.*| ?(stamp|s|sec|ms|lsw|msw))?|hdr t|t[lm]sw",
    COUNTER: r"(absolute ?)?(event|cell|row|file) ?(num(ber)?|no|nr|id|index|count)?|index|id|barcode"
    r"|unnamed \d+",
    PULSE: r"(event|cell) ?length|cent(er|re)|offset|(trigger )?(pulse )?width|residual|amplitude|doublet"
    r"|hdr \w+",
    DNA: r"(.* )?(dna\d?|intercalator|hoechst\d*|dapi|draq5)( .*)?",
    VIABILITY: r"(.* )?(viab\w*|live|dead|livedead\w*|l d|ld|cisplatin|cispt|zombie\w*|7 ?aad|propidium"
    r"|fv[sd]\d*|sytox|draq7|ghost)( .*)?|pi( [ahw])?",
    BEADS: r"(.* )?(beads?\d*|beaddist|eq\d?|bckg\w*|barcode\d*|bc\d+)( .*)?",
    LABEL: r"(\w+ )?(label|cluster|metacluster|population|gate|stage|batch|sample|patient|donor|condition"
    r"|group|replicate|capture|hour|day|week|time ?point|cell ?type|lineage)s? ?(id|no|num(ber)?|name)?"
    r"|(fit |opt )?(umap|t? ?sne) ?[xy\d]|(.* )?pseudotime( .*)?|(timeflow|delorean|flowsom) .*",
}
_COMPENSATED = re.compile(r"(?:FJ)?Comp[-_. ](.+)|<(.+)>", re.IGNORECASE)
_PULSE_SUFFIX = re.compile(r"(.+) (a|h|w|area|height|width|lin|log)")
_DYE_WORDS = re.compile(
    r"(?:fitc|percp|pe|apc|amcyan|cy|alexa|fluor|efluor|qdot|pac(?:ific)?|blue?|orange|violet|texas|red|tr"
    r"|fire|dazzle|cf|ecd|pc|af|ax|bb|bu?v|fl|h7|uv|yg|[bvyr]l?(?= ?\d\d?\b)"
    r"|(?!cd)[a-z]{1,3}(?= ?[3-8]\d\d\b)|[\d ])++"
)
_METALS = "Y|Ru|Rh|Pd|Ag|Cd|In|Sn|Te|I|Xe|Cs|Ba|La|Ce|Pr|Nd|Sm|Eu|Gd|Tb|Dy|Ho|Er|Tm|Yb|Lu|Os|Ir|Pt|Pb|Bi"
# "Cd14" is a gene, and "Cd114Di" and "114Cd" are cadmium.
_ISOTOPE = re.compile(
    rf"\(?(?:{_METALS})\(?\d{{2,3}}[\d.,]*\)?(?:D[id]|-Dual)|\d{{2,3}}(?:{_METALS})(?![a-z])"
)


@dataclass(frozen=True)
class Channel:
    """One column of a file."""

    detector: str
    name: str
    kind: str
    compensated: bool = False


def describe_channels(detectors: Sequence[str], stains: Sequence[str]) -> list[Channel]:
    """Name each channel by its stain, if it has one, and find its kind. Detectors and names are unique."""
    bare = [without_compensation_mark(detector) for detector in detectors]
    compensated = {short for short, full in zip(bare, detectors, strict=True) if short != full}
    stains = ["" if stain == full else stain for stain, full in zip(stains, detectors, strict=True)]
    stain_of = dict(zip(map(_words, bare), stains, strict=True))
    has_stains = any(stain and not _names_a_detector(stain) for stain in stains)

    kinds = []
    for full, detector, stain in zip(detectors, bare, stains, strict=True):
        kind = _kind_by_name(stain) or _kind_by_name(detector)
        if full == detector and detector in compensated:
            kind = UNCOMPENSATED
        elif kind is None and _is_second_pulse_measure(detector, stain_of):
            kind = PULSE
        elif kind is None:
            blank = has_stains and not stain and _PULSE_SUFFIX.fullmatch(_words(detector))
            kind = UNSTAINED if blank or _names_a_detector(stain or detector) else MARKER
        kinds.append(kind)
    if MARKER not in kinds:
        # Nobody typed the panel in, so the detectors are all there is to go by.
        kinds = [MARKER if kind == UNSTAINED else kind for kind in kinds]

    bare = [f"{d} uncompensated" if k == UNCOMPENSATED else d for d, k in zip(bare, kinds, strict=True)]
    bare = _told_apart(bare, [str(position + 1) for position in range(len(bare))])
    named = [kind not in (TIME, PULSE, UNCOMPENSATED) for kind in kinds]
    names = [stain if stain and use else d for stain, d, use in zip(stains, bare, named, strict=True)]
    return [
        Channel(detector, name, kind, detector in compensated)
        for detector, name, kind in zip(bare, _told_apart(names, bare), kinds, strict=True)
    ]


def split_header(header: str) -> tuple[str, str]:
    """Split FlowJo's ``Comp-PE-A :: CD14`` into detector and stain. Other headers have no stain."""
    detector, _, stain = header.partition("::")
    return detector.strip(), stain.strip()


def without_compensation_mark(detector: str) -> str:
    """Undo what FlowJo and flowCore do to the name of a compensated channel."""
    marked = _COMPENSATED.fullmatch(detector)
    return marked[1] or marked[2] if marked else detector


def names_mass_cytometry(names: Sequence[str]) -> bool:
    """Tell whether a good part of these detectors or stains are named after isotopes."""
    return sum(bool(_ISOTOPE.search(name)) for name in names) > len(names) / 4


def spelling_key(name: str) -> str:
    """Reduce a name to what stays the same when people retype it: ``HLA-DR`` equals ``hla_dr``."""
    return re.sub(r"[\s_./-]", "", name).casefold()


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z\d]+", name.lower()))


def _kind_by_name(name: str) -> str | None:
    words = _words(name)
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, words)), None)


def _names_a_detector(name: str) -> bool:
    """Tell ``PE-Cy7-A`` and ``Nd142Di`` from names that say what was stained."""
    if _ISOTOPE.fullmatch(name) or re.fullmatch(r"fl\d+( \w+)?|empty\d*|blank\d*|unstained", _words(name)):
        return True
    measured = _PULSE_SUFFIX.fullmatch(_words(name))
    return bool(measured and _DYE_WORDS.fullmatch(measured[1]))


def _is_second_pulse_measure(detector: str, stain_of: dict[str, str]) -> bool:
    """Tell whether this is the height or width of a pulse whose area was stored too."""
    measured = _PULSE_SUFFIX.fullmatch(_words(detector))
    if not measured or (area := f"{measured[1]} a") not in stain_of:
        return False
    # Analogue cytometers measure heights, and only the height then carries the stain.
    only_this_is_stained = stain_of[_words(detector)] and not stain_of[area]
    return measured[2] == "w" or (measured[2] == "h" and not only_this_is_stained)


def _told_apart(names: list[str], details: list[str]) -> list[str]:
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({detail})"
        for name, detail in zip(names, details, strict=True)
    ]
