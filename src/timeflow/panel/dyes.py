"""The names of dyes, metals and detectors, which say where a signal was measured and not what it marks."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

# Each name is asked about many times, and again for each file of a study.
remembered = lru_cache(maxsize=2048)

AREA, HEIGHT, WIDTH, PEAK_TIME = "area", "height", "width", "time to peak"

_GAP = r"[\s._/-]{0,3}"
_NANOMETRES = r"[3-8]\d\d"
_COLOUR = "(?:ultra ?violet|violet|blue?|green|grn|yellow|yel|orange|red|n?ir|uv|yg)"
# Dyes that are named by a brand and a wavelength, such as BV421 and Spark Blue 550.
_BRANDS = (
    "alexa(?: fluor™?)?", "af", "ax", "alx", "atto", "b[bvyr]", "buv", "byg", "brilliant \\w+?", "cf",
    "[ceim]fluor(?: [a-z]{1,3})?", "dazzle", "dl|dy(?:light)?", "ef", "fire", "horizon [a-z]{1,3}",
    f"{_COLOUR}(?: fluor)?", f"(?:kiravia|spark(?: plus)?|star bright|nova(?: fluor)?|real) {_COLOUR}",
    "spark(?: plus)? [a-z]", "n?f[bvyr]", "q(?:d|dot)?", "r[bvyr]", "sb(?:uv|[vbyr])?", "snv", "super bright",
    "vio(?: bright)?(?: [bvr])?", "[abegrvy]",
)  # fmt: skip
_OTHER_DYES = (
    "fitc", "per cp", "r?pe", "(?-i:(?!Apc))apc", "am cyan", "ecd", "h7", "kr?o", "pb", "tritc", "dazzle",
    r"(?:cy(?:anine)?|pc) [2357](?:[\s._-]?5)?", "(?:texas|tx) r(?:ed)?", "(?<=pe.)tr", "(?<=pe)tr",
    f"(?:pac(?:ific)?|cascade|krome|vio) (?:{_COLOUR}|b|o)", "vio bright",
)  # fmt: skip
# These mark cells by themselves, with no antibody.
_REPORTERS = (
    r"(?:[a-z]{0,2}[bcgry]fp|m cherry|(?:td)? tomato|m scarlet(?: i)?|m? venus|m? citrine|ds red|zs green"
    r"|m orange|m kate|m neon green|m turquoise|m? cerulean|m ruby|m plum)\d?|cfse|ctv|cell trace(?: \w+)?"
)
_METALS = (
    "Y|Ru|Rh|Pd|Ag|Cd|In|Sn|Sb|Te|I|Xe|Cs|Ba|La|Ce|Pr|Nd|Sm|Eu|Gd|Tb|Dy|Ho|Er|Tm|Yb|Lu|Hf|Ta|Os|Ir|Pt|Au|Hg"
    "|Pb|Bi"
)
_MASS = r"(?:89|9\d|1\d\d|20\d)"


def _spaced(pattern: str) -> str:
    """Let each space of a pattern stand for any punctuation, or none."""
    return pattern.replace(" ?", " ").replace(" ", _GAP)


_DYE = _spaced(f"(?:{'|'.join(_BRANDS)}) {_NANOMETRES}|{'|'.join(_OTHER_DYES)}")
_FILTER = rf"{_NANOMETRES}/+\d\d\d?(?:@{_NANOMETRES}(?:/[a-h])?)?"
_LABEL = re.compile(rf"(?<![^\W_])(?:(?:{_DYE}|{_FILTER}){_GAP}){{1,4}}(?<=[^\W_])(?![^\W_])", re.IGNORECASE)
_REPORTER = re.compile(_spaced(_REPORTERS), re.IGNORECASE)
# "Cd114" is a gene, and "Cd114Di" and "114Cd" are cadmium. Imaging adds gases, and its slide's elements.
_ISOTOPE = re.compile(
    rf"\(?(?:{_METALS})\(?{_MASS}[\d.,]*\)?[._-]?(?:D[id]|Dual)(?![a-z])|Cd\([\d,]+\)|\([\d:,]+\)D[id]"
    r"|(?<![^\W_])(?:[A-Z][a-z]){1,2}\d{2,3}D[id]\b|^(?:\d\d(?:ArAr|Kr)|Ta|Au|Fe|Si|Ca)$"
    rf"|(?<![^\W_])X?{_MASS}(?:{_METALS})(?![a-z])|(?<![^\W_])(?!Cd)(?:{_METALS}){_MASS}(?![^\W_])"
)
_BARE_MASSES = re.compile(rf"^X?{_MASS}(?:[_,]{_MASS})*[\s._-](?=\D)")
# The words that instruments use for a detector: its laser, its filter, its place or its number.
_OPTICS = re.compile(
    rf"(?:fl|pmt|ch|channel|det|detector|par|p)\d*|(?:{_COLOUR}|[uvbgyr]|nuv|dv)l?\d{{0,2}}|[a-h]"
    rf"|(?:{_COLOUR}|(?!cd)[a-z]{{1,2}})?{_NANOMETRES}(?:nm|[lbs]p|ch\d+|{_COLOUR}|[a-z])?|\d\d?\d?(?:{_COLOUR}|[a-z])?"
    r"|nm|[lbs]p|laser|fluor(?:escence)?|height|area|log|lin|hlin|hlog|alin|alog|empty|blank|unstained"
)
# Clinical laboratories write "45-FITC" for CD45.
_ANTIGENS_LIKE_OPTICS = re.compile(r"lin|p\d\d+|.*(?:b220|f4 ?80).*|[12]?\d?\d[a-z]?")
# "B7-A" is a detector, but "B7", "GL7" and "BP-1" are antigens.
_SHORT_CODE = re.compile(r"(?!fl|ch)[a-z]{1,2} ?\d\d?(?: \d)?")
_LASER_AND_FILTER = re.compile(rf"(?!cd|f.?480)[a-z]{{1,3}}{_GAP}{_NANOMETRES}", re.IGNORECASE)
_ARRAY_ELEMENT = re.compile(
    rf"(uv|v|b|yg|y|r|ir|{_NANOMETRES}(?:nm)?(?=[ _-]?ch))[ _-]?(?:ch)?\d{{1,3}}(?: \(\d+\))?", re.IGNORECASE
)
IRIDIUM = (191, 193)  # It labels no antibody, only the DNA intercalator.
# No cytometer with a filter for each dye has this many detectors behind one laser.
_FEWEST_IN_ARRAY = 10

_MEASURES = {
    "a": AREA, "area": AREA, "int": AREA, "integral": AREA, "h": HEIGHT, "height": HEIGHT, "peak": HEIGHT,
    "w": WIDTH, "width": WIDTH, "tof": WIDTH, "t": PEAK_TIME,
}  # fmt: skip
_MEASURE = re.compile(
    r"(?P<base>.*?[^\s._-])(?:[\s._-]+(?P<early>log|lin))??"
    rf"(?:[\s._-]+(?P<measure>{'|'.join(_MEASURES)})|(?=[\s._-]))(?:[\s._-]*(?P<late>log|lin))?",
    re.IGNORECASE,
)
_LETTERED_FAMILIES = re.compile(
    r"(?:.*[\W_])?(?:hla|h2|ig|ly.?\d+|siglec|nkg2|granzyme|gr?zm?|cyclin|troponin|lamin|vegf|melan|pan)"
    r"|(?:mhc.*\W)?i",
    re.IGNORECASE,
)


@remembered
def split_measure(name: str) -> tuple[str, str, bool]:
    """Split ``FL1-Log_Height`` into its detector, its measure of the pulse, and whether that is logarithmic.

    A last letter that belongs to the marker, as in ``HLA-A`` and ``Granzyme A``, stays with it.
    """
    found = _MEASURE.fullmatch(re.sub(r"\((area|height|peak|width)\)$", r" \1", name, flags=re.IGNORECASE))
    if not found or _LETTERED_FAMILIES.fullmatch(found["base"]):
        return name, "", False
    scale = (found["early"] or found["late"] or "").lower()
    return found["base"], _MEASURES.get((found["measure"] or "").lower(), ""), scale == "log"


@remembered
def without_dyes(name: str) -> str:
    """Leave a gap for each dye, metal and filter in a name."""
    rest = _LABEL.sub(" ", name)
    # Beside a dye, a bare number is a CD number.
    return _ISOTOPE.sub(" ", _BARE_MASSES.sub(" ", name) if rest == name else rest)


def is_reporter(name: str) -> bool:
    """Tell whether this is a fluorescent protein or a tracing dye, which needs no other name."""
    return bool(_REPORTER.fullmatch(split_measure(name)[0]))


@remembered
def names_a_detector(name: str) -> bool:
    """Tell ``PE-Cy7-A``, ``530/30 Blue`` and ``Nd142Di`` from names that say what was stained."""
    base, measure, _ = split_measure(name)
    if measure and _LASER_AND_FILTER.fullmatch(base):
        return True
    words = re.findall(r"[^\W_]+", _REPORTER.sub(" ", without_dyes(base)).lower())
    rest = " ".join(words)
    if _ANTIGENS_LIKE_OPTICS.fullmatch(rest) or (not measure and _SHORT_CODE.fullmatch(rest)):
        return False
    return bool(name) and all(map(_OPTICS.fullmatch, words))


def has_isotope(name: str) -> bool:
    """Tell whether a name holds a metal and its mass."""
    return bool(_ISOTOPE.search(name))


def isotope_mass(name: str) -> int | None:
    """Read the mass, 151, from ``Eu151Di``, ``151Eu_CD123`` or ``Eu(150.919)-Dual``. A sum has none."""
    found = _ISOTOPE.search(name)
    masses = re.findall(r"\d+(?:\.\d+)?", found[0]) if found else []
    return round(float(masses[0])) if len(masses) == 1 else None


def detector_arrays(names: Iterable[str]) -> set[str]:
    """Pick out the raw detectors of a spectral cytometer, which come in a long row for each laser."""
    lasers = {
        name: (found[1].lower(), split_measure(name)[0])
        for name in names
        if (found := _ARRAY_ELEMENT.fullmatch(split_measure(name)[0])) and split_measure(name)[1]
    }
    lengths = Counter(laser for laser, _ in set(lasers.values()))
    return set(lasers) if max(lengths.values(), default=0) >= _FEWEST_IN_ARRAY else set()
