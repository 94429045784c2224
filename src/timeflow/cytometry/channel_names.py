"""The words by which instruments and software name the channels that are no markers."""

import re

from timeflow.cytometry import channels, dyes
from timeflow.cytometry.markers import names_an_antigen, short_name


def _table(patterns: dict[str, str]) -> dict[str, re.Pattern[str]]:
    """Compile patterns that are sought as whole words, in a name that `_words` has spaced."""
    return {kind: re.compile(rf"\b(?:{pattern})\b") for kind, pattern in patterns.items()}


# What a detector measures, or was stained with.
_MEASURED = _table({
    channels.SCATTER: r"\d*(?:[vbry]|uv)?[fsb]sc\d*(?:[ahw]|par|perp)?|^(?:fs|ss|ev)\d?|\d*[lms]als|scatter"
    r"|(?:forward|side|back)scatter|light ?loss|extinction|^ext$",
    channels.VIABILITY: r"viab\w*|live|dead|livedead\w*|^l d|l d$|ld|cisplatin|cispt|zombie\w*|7 ?aad"
    r"|propidium|fv[sd]\d*|sytox|draq ?7|ghost|viakrome|viadye|viobility|to ?pro ?3|^pi$|^(?:aqua|vivid)$"
    r"|fixable|helix ?np|^ld ?(?:n?ir|aqua|blue|violet|red|yellow|green)",
    channels.DNA: r"^dna ?\d?(?! ?pk)|dna ?\d?$|intercalator|iridium|hoechst\d*|dapi"
    r"|draq ?5|(?:dye|fx) ?cycle",
    channels.BEADS: r"beads?\d*|beaddist|eq\d?|\d*bckg\w*|background|barcod(?:e|ing)\d*|mcb\d*"
    r"|^(?:cd45 ?|cd298 ?|b2m ?)?bc ?\d\d?$|^bc$|^bc (?:separation|neg|pos)|mahalanobis",
    channels.UNSTAINED: r"^af\d?$|auto ?fluo\w*|^(?:empty|blank|unstained|unused|none|na|n a|fmo) ?\d*$"
    # A mass cytometer watches for contaminants on these.
    r"|environ\w*|contam\w*|^(?:xenon|argon|tin|iodine|cesium|caesium|barium|lead)$",
    channels.IMAGE: r"eccentricity|diffusivity|moment|cent(?:er|re) of mass|delta com|^size|centroid\w*"
    r"|(?:max|total) intensity [a-z].*|^correlation|solidity|perimeter|circularity|aspect ratio|gradient"
    r"|(?:major|minor|long|short) ?axis\w*|diameter|orientation|convex|euler|roundness|pixel"
    # IDEAS names the mask in each feature, and only one of them is an amount of dye.
    r"|^(?!intensity ).* m(?:0\d|1[0-2]|c)\b|^bkgd|similarity|bright detail",
})  # fmt: skip
# What an instrument or a program notes about an event. No stain is taken for one of these.
_NOTED = _table({
    channels.TIME: r"^time(?:\d|stamp)?(?! ?point)|^hdr t$|^t[lm]sw$",
    channels.PULSE: r"(?:event|cell) ?(?:length|width)|pulse|^hdr"
    r"|^(?:cent(?:er|re)|offset|width|residual|amplitude|tof|doublet)$",
    channels.LABEL: r"(?:label|(?:meta|sub)?cluster|population|gate|stage|batch|sample|patient|donor"
    r"|subject|mouse|animal|condition|treatment|genotype|group|replicate|capture|hour|day|week"
    r"|class(?:ification)?|phenotype|neighbou?rhood)s?(?:id|\d+)?|^(?:age|sex|dose)|^tissue$|yn$|pop|tma"
    r"|time ?point|cell ?type|leiden|louvain|phenograph|kmeans|flow ?som\w*|^som|embed ?som\d*"
    r"|umap\w*|(?:opt|fit|vi|bh)? ?t? ?sne ?[xy\d]?|phate\d*|trimap\d*|pacmap\d*"
    r"|pseudotime|wanderlust|wishbone|^(?:timeflow|delorean|omiq)",
    channels.INSTRUMENT: r"sort|sorted|sorting|drop|tray|plate|well(?:id)?|bits|roi|classifier|flags?|speed"
    r"|protocol|saturat(?:ed|ion)|waveform|trigger|^(?:row|col|column)$|^event info|ratio|checksum",
    channels.IMAGE: r"position|location|coord(?:inate)?s?|tile|fov|^(?:pos )?([xyz])(?: pos| \1)?$|size"
    r"|^area|(?:cell|nucleus|nuclear|cytoplasm|membrane) area|^extent$|homogeneity|entropy|caliper",
    channels.COUNTER: r"^(?:absolute |orig |original )?(?:event|cell|row|file|object)s? ?"
    r"(?:num(?:ber)?|no|nr|id|index|count)?$|index|id$|number ?\d?$|^unnamed \d+$",
})  # fmt: skip
_BARCODE = re.compile(r"barcod|mcb|bc")
# These are results even if they name an antigen, as a lineage does.
_RESULT = re.compile("^(?:timeflow|delorean)|classification$", re.IGNORECASE)


@dyes.remembered
def measured_kind(name: str) -> str | None:
    """Tell scatter, and the reagents that are no markers, by a detector's name or a stain."""
    for spelling in dict.fromkeys([name, short_name(name), dyes.split_measure(name)[0]]):
        words = _words(spelling)
        found = [kind for kind, pattern in _MEASURED.items() if pattern.search(words)]
        # Beads share their metals with antibodies, and panels note that beside the antigen.
        if found == [channels.BEADS] and names_an_antigen(name) and not _BARCODE.search(words):
            return None
        # "Size (FSC)" is a feature of the scatter's image.
        if found:
            return channels.IMAGE if channels.IMAGE in found else found[0]
    return channels.DNA if dyes.isotope_mass(name) in dyes.IRIDIUM and dyes.names_a_detector(name) else None


@dyes.remembered
def noted_kind(name: str) -> str | None:
    """Tell clocks, counters, sorters' notes, positions and labels by a column's name."""
    if names_an_antigen(name) and not _RESULT.search(name):
        return None
    words = _words(name)
    return next((kind for kind, pattern in _NOTED.items() if pattern.search(words)), None)


def _words(name: str) -> str:
    """Space the words of ``PlateLocationX`` and ``Event_length`` alike."""
    return " ".join(re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()))
