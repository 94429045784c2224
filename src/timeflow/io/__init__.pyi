from ._fcs_writer import extend_fcs as extend_fcs
from ._read import read as read
from ._spillover import read_spillover as read_spillover
from ._table_writer import write_table as write_table
from .panel import panel_table as panel_table
from .sources import list_files as list_files
from .summaries import read_summaries as read_summaries
