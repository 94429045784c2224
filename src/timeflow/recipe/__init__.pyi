from ._analysis import Analysis as Analysis
from ._analysis import run as run
from ._ordering import order_snapshot as order_snapshot
from ._recipe import Recipe as Recipe
