"""What the names in a file say about the instrument that measured it."""

import re
from collections.abc import Sequence

from timeflow.panel import channels, dyes
from timeflow.panel.channels import Channel, spelling_key
from timeflow.panel.markers import names_an_antigen

# A panel is made of antigens, and a table of genes has one here and there.
_PANEL_SHARE = 0.25
_NAMES_INSPECTED = 200
_FEWEST_GENES = 20
_GENE_HEADER = re.compile(
    r"(gene|feature|symbol|ensembl)s?([ _.]?(gene|id|name|symbol|short))*", re.IGNORECASE
)
_CELL = re.compile(r".*[ACGT]{8,}.*|(?i:cell)[ _.-]?\d+")
_NUMBERED_GENE = re.compile(r"ENS[A-Z]*[GT]\d+.*|(?i:gene)[ _.-]?\d+")


def names_mass_cytometry(panel: Sequence[Channel]) -> bool:
    """Tell whether a good part of the channels are named after isotopes, or one is an event's length."""
    isotopes = sum(dyes.has_isotope(f"{c.detector} {c.name}") for c in panel[:_NAMES_INSPECTED])
    return isotopes > _PANEL_SHARE * len(panel) or has_event_length(panel)


def has_event_length(panel: Sequence[Channel]) -> bool:
    """Tell whether there is the channel that only mass cytometers have."""
    return any(spelling_key(channel.name) in ("eventlength", "celllength") for channel in panel)


def lacks_unmixing(panel: Sequence[Channel]) -> bool:
    """Tell whether the markers are a spectral cytometer's raw detectors."""
    return bool(dyes.detector_arrays(channel.name for channel in panel if channel.kind == channels.MARKER))


def names_a_panel(panel: Sequence[Channel]) -> bool:
    """Tell whether a column is scatter, or a good part of them name an antigen or a dye."""
    names = [channel.name for channel in panel[:_NAMES_INSPECTED]]
    known = sum(names_an_antigen(name) or dyes.without_dyes(name) != name for name in names)
    scatter = any(channel.kind == channels.SCATTER for channel in panel[:_NAMES_INSPECTED])
    return known > _PANEL_SHARE * len(names) or scatter


def lacks_signs_of_cytometry(panel: Sequence[Channel]) -> bool:
    """Tell whether a table has many columns, whose names are not those of a panel."""
    return len(panel) >= _FEWEST_GENES and not names_a_panel(panel)


def has_features_in_rows(header: Sequence[str], first_column: Sequence[str]) -> bool:
    """Tell whether a table lies on its side, as tables of genes usually do."""
    rows, columns = first_column[:_NAMES_INSPECTED], header[1:_NAMES_INSPECTED]
    if not rows or 2 * len(set(rows)) <= len(rows) or not _rarely(_CELL, rows):
        return False
    if _GENE_HEADER.fullmatch(header[0]) or not (_rarely(_CELL, columns) and _rarely(_NUMBERED_GENE, rows)):
        return True
    if any(map(names_an_antigen, columns)):
        return False
    # Cells are numbered from a few stems, and nearly every gene has letters of its own.
    stems = {found[1] for row in rows if (found := re.fullmatch(r"([A-Za-z]{2,10})[A-Za-z\d.-]{0,8}", row))}
    return len(rows) >= _FEWEST_GENES and len(stems) > _PANEL_SHARE * len(rows)


def _rarely(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    return 2 * sum(bool(pattern.fullmatch(name)) for name in names) <= len(names)
