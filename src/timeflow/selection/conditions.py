"""Read conditions on cells, such as ``CD45 > 1000, CD3 low``, as (name, wanted) pairs.

What is left out is the pair of `NOT` and the conditions that those cells meet.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from timeflow.cytometry.gating.stored import find_gate
from timeflow.cytometry.units import COMPARISONS, Limit
from timeflow.panel.matching import matching_markers

Conditions: TypeAlias = list[tuple[str, Any]]
GATE, LINEAGE, NOT, POLYGON = "gate", "lineage", "not", "polygon"
HIGH, LOW = "high", "low"
_HIGH, _LOW = "high|hi|pos", "low|lo|neg"
_SIGNS = str.maketrans({"≥": ">=", "≤": "<=", "−": "-"})
_COMPARISON = "|".join(COMPARISONS)
# As on a cytometer's axes: 50K, 10^3.
_NUMBER = r"[-+]?(?:10\^\d{1,2}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+|[kKM])?)"
_LIMIT = re.compile(rf"({_COMPARISON})\s*({_NUMBER})")
_THRESHOLD = re.compile(
    rf"(?:(?P<other>{_NUMBER})\s*(?P<mirrored>{_COMPARISON}))?(?P<name>[^<>=]+)(?P<limit>{_LIMIT.pattern})"
)
_OR = re.compile(r"\sor\s")
_LABEL = re.compile(r"(?P<key>[^=≠]*?)(?P<sign>!=|≠|==?)(?P<label>.*)", re.DOTALL)
# A hyphen that runs on into a word may be part of a name, as in HLA-DR. Only the panel can tell.
_TERM = re.compile(
    rf"""(?P<name>[^,]+?)
    (?P<level> [\s=:]+(?i:{_HIGH}|{_LOW})\b | (?:{_HIGH}|{_LOW})(?=[\s/A-Z]|$) | \s*(?:\++|−|-(?=[\s/]|$)) )
    [\s/]*""",
    re.VERBOSE,
)


def read_level(wanted: object) -> str | None:
    """Read any spelling of `HIGH` or `LOW`."""
    spellings = {HIGH: rf"{_HIGH}|\+", LOW: f"{_LOW}|-|−"}
    return next((key for key, words in spellings.items() if re.fullmatch(words, str(wanted), re.I)), None)


def read_limits(wanted: object) -> list[Limit]:
    """Read ``< 500`` or ``> 100, < 500``. Anything else has no limits."""
    found = [_LIMIT.fullmatch(part.strip()) for part in str(wanted).translate(_SIGNS).split(",")]
    return [Limit(match[1], _number(match[2])) for match in found if match] if all(found) else []


def plain_conditions(conditions: Conditions) -> Iterator[tuple[str, Any]]:
    """List the conditions, with those of the cells that are left out."""
    for key, wanted in conditions:
        yield from plain_conditions(wanted) if key == NOT else [(key, wanted)]


@dataclass(frozen=True)
class Names:
    """The names that settle what a text leaves open."""

    panel: Sequence[str] = ()
    columns: Collection[str] = ()
    gates: Collection[str] = ()
    flags: Collection[str] = ()
    """The columns that are true or false, and so are conditions by themselves."""


def parse_conditions(text: str, names: Names, *, may_negate: bool = True) -> Conditions:
    """Read conditions between commas, or nothing if one of them is not understood."""
    conditions: Conditions = []
    parts = text.split(",")
    while parts:
        # A name may hold commas, as those of FlowJo's quadrants do, and so may the brackets after "not".
        for used in range(len(parts), 0, -1):
            run = ",".join(parts[:used]).strip()
            found = _gates(run, names.gates) or (_negated(run, names) if may_negate else [])
            if found:
                break
        if run and not (found := found or _condition(run, names)):
            return []
        conditions += found
        parts = parts[used:]
    return conditions


def _negated(text: str, names: Names) -> Conditions:
    """Read ``not …`` or ``… != …``. Either reaches to the next comma that is in no name and no brackets."""
    if bracketed := re.fullmatch(rf"{NOT}\s*\(([^()]*(?:\([^()]*\)[^()]*)*)\)", text, re.IGNORECASE):
        found = parse_conditions(bracketed[1], names, may_negate=False)
        return [(NOT, found)] if found else []
    if word := re.match(rf"{NOT}\s+", text, re.IGNORECASE):
        text = text[word.end() :]
    elif (label := _LABEL.fullmatch(text)) and label["sign"][0] != "=":
        text = f"{label['key']}={label['label']}"
    else:
        return []
    found = _gates(text, names.gates) or ([] if "," in text else _condition(text, names))
    return [(NOT, found)] if found else []


def _condition(part: str, names: Names) -> Conditions:
    if part in names.flags:
        return [(part, True)]
    if polygon := re.fullmatch(rf"{POLYGON}\s*\((.*)\)", part, re.IGNORECASE):
        return [(POLYGON, polygon[1])]
    label = _label(part)
    if label and (label[0][0] in names.columns or label[0][0] == LINEAGE):
        return label
    return _threshold(part) or _levels(part, names.panel) or label


def _gates(text: str, gates: Collection[str]) -> Conditions:
    text = re.sub(rf"^{GATE}\s*==?\s*", "", text)
    for names in ([text], _OR.split(text)):
        if all(find_gate(name, gates) for name in names):
            return [(GATE, names if len(names) > 1 else text)]
    return []


def _label(part: str) -> Conditions:
    if not (match := _LABEL.fullmatch(part)) or match["sign"][0] != "=":
        return []
    key = match["key"].strip()
    labels = [re.sub(r"""^(['"])(.*)\1$""", r"\2", own.strip()) for own in _OR.split(match["label"])]
    if not key or key.endswith(("<", ">")) or not all(labels):
        return []
    return [(key, labels if len(labels) > 1 else labels[0])]


def _threshold(part: str) -> Conditions:
    match = _THRESHOLD.fullmatch(part.translate(_SIGNS))
    if not match:
        return []
    limits = match["limit"]
    if match["other"]:
        limits = f"{match['mirrored'].translate(str.maketrans('<>', '><'))} {match['other']}, {limits}"
    return [(match["name"].strip(), limits)]


def _levels(part: str, panel: Sequence[str]) -> Conditions:
    whole = _TERM.fullmatch(part)
    terms = [whole] if whole and whole["name"] in panel else list(_TERM.finditer(part))
    if "".join(term[0] for term in terms) != part or any(set("<=>") & set(term["name"]) for term in terms):
        return []
    levels: Conditions = []
    for term in terms:
        *negative, last = _split_at_minus(term["name"], panel) or [term["name"]]
        high = re.search(rf"\+|{_HIGH}", term["level"], re.IGNORECASE)
        levels += [*((name, LOW) for name in negative), (last, HIGH if high else LOW)]
    return levels


def _split_at_minus(name: str, panel: Sequence[str]) -> list[str]:
    """Read ``CD38-HLA-DR`` as markers of the panel, if it can be."""
    pieces, markers = name.split("-"), []
    while pieces:
        starts = ["-".join(pieces[:n]) for n in range(len(pieces), 0, -1)]
        longest = next((start for start in starts if matching_markers(start, panel)), None)
        if longest is None:
            return []
        markers.append(longest)
        pieces = pieces[longest.count("-") + 1 :]
    return markers


def _number(text: str) -> float:
    return float(text.replace("10^", "1e").replace("M", "e6").lower().replace("k", "e3"))
