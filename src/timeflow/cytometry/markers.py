"""What a marker's name says: its short name, and whether it marks a cell's type or its state."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from timeflow.cytometry import dyes
from timeflow.cytometry.channels import spelling_key

# A marker's role. The first two are CATALYST's names (Nowicka et al. 2017).
TYPE, STATE, COPY = "type", "state", "copy"
ROLES = (TYPE, STATE, COPY)

# With fewer markers of cell type than this, the state markers are probably what the panel is about.
_FEWEST_TYPE_MARKERS = 6

_ANTIGENS = (
    r"cd\d{1,3}[a-z]{0,2}", "b220", r"c?[cx]?c[rl]\d+|cx3cr1", "hla.?[a-z]+", "mhc.?(?:i+|[12])", "i.?a.?i.?e",
    r"ig[adegm]\d?", "[a-z]{0,2}tcr.{0,6}", r"ly.?\d+[a-z]?", r"nk.?1.?1|nkg2[a-d]|nkp\d\d|klrg.?1",
    "f4.?80",
    "sca.?1", "c.?kit", "gr.?1", "ter.?119", "flt.?3", "siglec.?[a-z0-9]", "pd.?l?[12]", "tim.?3", "lag.?3",
    "ctla.?4", "icos", "tigit", "foxp3", "t.?bet", "gata.?3", "ror.{1,6}", "eomes", "helios", "pax.?5", "tdt",
    "epcam", "vimentin", "[en].?cadherin", "(?:pan.?)?(?:cyto)?keratin", "mpo", "fc.r.{1,3}", "kappa|lambda",
    "granzyme.?[a-z]?", "perforin", "ki.?67", r"ifn.{0,6}|tnf.{0,6}|il.?\d+[a-z]{0,2}", "lin(?:eage)?|dump",
)  # fmt: skip
_KINASE_TARGETS = (
    r"stat\d|erk|akt|s6|p38|creb|nf.?[kκ]b|p65|syk|zap|btk|plc|src|slp|shp|mapk|mek|h3|hh3|histone|rb|4e.?bp"
    r"|tyr|lck|lat|crk|jnk|mtor|ampk|smad|gsk|blnk|h2a"
)
_STATE_MARKERS = (
    # pSTAT5 and p-ERK, but not the antigens pTα, pDCA-1, pMHC and pIgR.
    r"(?-i:p(?!T[aα]\b|DC|MHC|Ig|Hrodo|an)[._ -]?[A-Z]).*", f"p.?(?:{_KINASE_TARGETS}).*", "phospho.*",
    "m?ki.?67", "pcna", "[bie]r?du", "cyclin.*", "geminin", "[gγ](?:amma)?.?h2a.?x",
    "(?:c|cl|cleaved|active)?.?(?:parp|casp(?:ase)?).*", "annexin.*", "(?:total.?)?i[kκ]b.*",
    r"ifn.?(?:[abgαβγy]|alpha|beta|gamma)?|tnf.?(?:[aα]|alpha)?|il.?\d+[abfβ]?|gm.?csf|mip.?1.*",
)  # fmt: skip
_ANTIGEN = re.compile(rf"(?<![^\W_])(?:{'|'.join(_ANTIGENS)})(?![^\W_])", re.IGNORECASE)
_STATE_MARKER = re.compile(rf"(?<![^\W_])(?:{'|'.join(_STATE_MARKERS)})$", re.IGNORECASE)
# CD3-1 and CD3-2 are one antibody on two channels, but CD45-1 and CD45-2 may be two alleles.
_NUMBERED_COPY = re.compile(r"(CD(?!45\W|45_|90)\d+[a-z]*)[_-]\d", re.IGNORECASE)


def short_name(name: str) -> str:
    """Drop the dye, metal or filter from a marker's name. A name that holds nothing else stays as it is.

    Examples
    --------
    >>> [short_name(name) for name in ["148-CD34", "BUV395.CD11b", "CD3 : FITC - Area", "PE-A"]]
    ['CD34', 'CD11b', 'CD3', 'PE-A']
    """
    bare, measure, _ = dyes.split_measure(name.removesuffix(")") if name.endswith("-A)") else name)
    rest = dyes.without_dyes(bare)
    if rest == bare and not (measure and _ANTIGEN.search(bare)):
        return name
    rest = re.sub(r"\([\s._/-]*(?:\)|$)|\[[\s._/-]*\]", " ", rest)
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
    if len(of_type) >= _FEWEST_TYPE_MARKERS:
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
