from ._files import extend_fcs as extend_fcs
from ._files import list_files as list_files
from ._files import panel_table as panel_table
from ._files import read_summaries as read_summaries
from ._read import read as read
from ._spillover import read_spillover as read_spillover
from ._table_writer import write_table as write_table
