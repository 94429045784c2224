"""The public readers and writers that lie with their subjects, which use them too."""

from timeflow.cytometry.files.fcs_writer import extend_fcs
from timeflow.cytometry.files.panel_table import panel_table
from timeflow.cytometry.files.sources import list_files
from timeflow.reference.summaries import read_summaries

__all__ = ["extend_fcs", "list_files", "panel_table", "read_summaries"]
