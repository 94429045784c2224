"""What a marker's name says, and the names of populations by their markers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from timeflow.numerics.arrays import Floats, Ints, Mask
from timeflow.panel import dyes
from timeflow.panel.channels import spelling_key

# A marker's role. The first two are CATALYST's names (Nowicka et al. 2017).
TYPE, STATE, COPY = "type", "state", "copy"
ROLES = (TYPE, STATE, COPY)
# With fewer markers of cell type than this, the state markers are probably what the panel is about.
_FEWEST_TYPE_MARKERS = 6
_ANTIGENS = (
    r"cd\d{1,3}[a-z]{0,2}", "b220", r"c?[cx]?c[rl]\d+|cx3cr1", "hla.?[a-z]+", "mhc.{0,7}(?:i+|[12])|gl.?7",
    r"ig[adegm]\d?", "[a-z]{0,2}tcr.{0,6}", r"ly.?\d+[a-z]?", r"nk.?1.?1|nkg2[a-d]|nkp\d\d|klrg.?1",
    "f4.?80", "i.?a.?i.?e",
    "sca.?1", "c.?kit", "gr.?1", "ter.?119", "flt.?3", "siglec.?[a-z0-9]", "pd.?l?[12]", "tim.?3", "lag.?3",
    "ctla.?4", "icos", "tigit", "foxp3", "t.?bet", "gata.?3", "ror.{1,6}", "eomes", "helios", "pax.?5", "tdt",
    "epcam", "vimentin", "[en].?cadherin", "(?:pan.?)?(?:cyto)?keratin", "mpo", "fc.r.{1,3}", "kappa|lambda",
    "granzyme.?[a-z]?", "perforin", "ki.?67", r"ifn.{0,6}|tnf.{0,6}|il.?\d+[a-z]{0,2}", "lin(?:eage)?|dump",
)  # fmt: skip
_KINASE_TARGETS = (
    r"stat\d|erk|akt|s6|p38|creb|nf.?[kκ]b|p65|syk|zap|btk|plc|src|slp|shp|mapk|mek|h3|hh3|histone|rb|4e.?bp"
    r"|tyr|lck|crk|jnk|mtor|ampk|smad|gsk|blnk|h2a"
)
_STATE_MARKERS = (
    # pSTAT5 and p-ERK, but not the antigens pTα, pDCA-1, pMHC and pIgR.
    r"(?-i:p(?!T[aα]\b|DC|MHC|Ig|Hrodo|an)[._ -]?[A-Z]).*", f"p.?(?:{_KINASE_TARGETS}).*", "phospho.*",
    # Panels often leave out the p of these.
    r"stat\d|erk[\d/_.]*|akt|s6|p38|creb|nf.?[kκ]b|mapkapk.?2",
    "m?ki.?67", "pcna", "[bie]r?du", "cyclin.*", "geminin", "[gγ](?:amma)?.?h2a.?x",
    "(?:c|cl|cleaved|active)?.?(?:parp|casp(?:ase)?).*", "annexin.*", "(?:total.?)?i[kκ]b.*",
    r"ifn.?(?:[abgαβγy]|alpha|beta|gamma)?|tnf.?(?:[aα]|alpha)?|il.?\d+[abfβ]?|gm.?csf|mip.?1.*",
)  # fmt: skip
_ANTIGEN = re.compile(rf"(?<![^\W_])(?:{'|'.join(_ANTIGENS)})(?![^\W_])", re.IGNORECASE)
_STATE_MARKER = re.compile(rf"(?<![^\W_])(?:{'|'.join(_STATE_MARKERS)})$", re.IGNORECASE)
# CD3-1 and CD3-2 are one antibody on two channels, but CD45-1 and CD45-2 may be two alleles.
_NUMBERED_COPY = re.compile(r"(CD(?!45\W|45_|90)\d+[a-z]*)[_-]\d", re.IGNORECASE)
_SECOND_MARKER = 0.4  # A second marker is named if it stands out by this share of the first.
_SLIGHT = 0.1  # A gain of this share of the greatest loss is none.
_COMPONENT = re.compile(
    r"(?:PC|DC|IC|LSI|UMAP|t-?SNE|harmony|comp(?:onent)?|dim|factor)?[\s._-]?\d+", re.IGNORECASE
)


@dyes.remembered
def short_name(name: str) -> str:
    """Drop the dye, metal or filter from a marker's name. A name that holds nothing else stays as it is.

    Examples
    --------
    >>> [short_name(name) for name in ["148-CD34", "BUV395.CD11b", "CD3 : FITC - Area", "PE-A"]]
    ['CD34', 'CD11b', 'CD3', 'PE-A']
    """
    noted = re.fullmatch(r"(.+) \((.+)\)", name)
    if noted and dyes.names_a_detector(noted[2]) and not dyes.names_a_detector(name):
        return short_name(noted[1])
    bare = dyes.split_measure(name)[0]
    rest = dyes.without_dyes(bare)
    # Without a dye before it, only a measure that is plainly one goes: "CD8 a" is no area.
    if rest == bare and not (_ANTIGEN.search(bare) and re.search(r"(\d-[AH]|(?i:area|height))$", name)):
        return name
    rest = re.sub(r"\([\s._/-]*\)|\[[\s._/-]*\]", " ", rest)
    rest = " ".join(rest.strip(" .:;,_/|@*-").split())
    return name if dyes.names_a_detector(name) or not rest else rest


def short_names(names: Iterable[str]) -> list[str]:
    """Give each marker its short name, unless another would have the same."""
    names = list(map(str, names))
    short = list(map(short_name, names))
    counts = Counter(short)
    return [brief if counts[brief] == 1 else name for brief, name in zip(short, names, strict=True)]


def marker_key(name: str) -> str:
    """Reduce a name to what stays the same when the marker is retyped, or moves to another dye."""
    return spelling_key(short_name(name))


@dyes.remembered
def names_an_antigen(name: str) -> bool:
    """Tell whether a name holds one of the well-known targets of antibodies."""
    return not dyes.names_a_detector(name) and bool(_ANTIGEN.search(dyes.without_dyes(name)))


def is_one_antigen(name: str) -> bool:
    """Tell whether a name is a well-known target of antibodies, with nothing but a dye beside it."""
    return bool(_ANTIGEN.fullmatch(short_name(name)))


def default_roles(names: Sequence[str], brightness: Sequence[float]) -> list[tuple[str, str]]:
    """Give each marker its role, and the reason if that is not `TYPE`. The brightest of copies counts."""
    short = list(map(short_name, names))
    roles = [(TYPE, "")] * len(names)
    is_state = [bool(_STATE_MARKER.search(name)) for name in short]
    of_type = {
        name for name, state in zip(short, is_state, strict=True) if not state and _ANTIGEN.search(name)
    }
    # A table of genes has some of each too, but mostly others.
    if len(of_type) >= _FEWEST_TYPE_MARKERS and 2 * (len(of_type) + sum(is_state)) >= len(names):
        reason = "it marks signalling, division or death"
        roles = [(STATE, reason) if state else (TYPE, "") for state in is_state]

    antibodies = defaultdict(list)
    for position, name in enumerate(short):
        numbered = _NUMBERED_COPY.fullmatch(name)
        antibodies[spelling_key(numbered[1] if numbered else name)].append(position)
    for copies in antibodies.values():
        brightest = max(copies, key=lambda position: brightness[position])
        for position in set(copies) - {brightest}:
            roles[position] = (COPY, f"it is the same antibody as {names[brightest]}")
    return roles


def marker_names(
    levels: Floats, baseline: Floats, markers: Sequence[str], positive: Floats | float = -np.inf
) -> list[str]:
    """Give each row of `levels` a unique name, such as "CD19+ CD20+", against the others and `baseline`.

    Levels under a marker's `positive` one are all negative. A row that has gained no marker goes by those
    that have become negative, as in "CD45RA-". One with neither, as among principal components, is numbered.
    """
    is_marker = np.array([not _COMPONENT.fullmatch(marker) for marker in markers], bool)
    every = np.maximum(np.vstack([levels, baseline]), positive)
    names: list[str] = []
    for row, level in enumerate(every[:-1]):
        others = np.delete(every, row, axis=0)
        change = level - np.median(others, axis=0)
        is_negative = is_marker & (level <= positive)
        if change.max(initial=0) >= -_SLIGHT * change[is_negative].min(initial=0):
            best, sign = _highest(level, others, is_marker), "+"
        else:
            best, sign = _highest(-level * is_negative, -others * is_negative, is_negative), "-"
        name = " ".join(short_name(markers[marker]) + sign for marker in best) or f"Lineage {row + 1}"
        repeats = sum(earlier.partition(" #")[0] == name for earlier in names)
        names.append(f"{name} #{repeats + 1}" if repeats else name)
    return names


def _highest(level: Floats, others: Floats, among: Mask) -> Ints:
    """Find up to two markers in which a population stands out above the `others`."""
    # A marker counts most if no other population has it, and somewhat if few do.
    usual = np.median(others, axis=0)
    contrast = 2 * level - others.max(axis=0) - usual
    ranked = np.argsort(-contrast, kind="stable")
    # A marker that all lack has no contrast, but no claim either.
    present = among & (level - usual >= _SECOND_MARKER * (level - usual).max(initial=0)) & (level > usual)
    best = ranked[present[ranked]][:2]
    return best[:1] if len(best) == 2 and contrast[best[1]] < _SECOND_MARKER * contrast[best[0]] else best
