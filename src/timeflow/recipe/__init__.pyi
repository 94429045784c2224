from ._analysis import Analysis as Analysis
from ._analysis import run as run
from ._recipe import Recipe as Recipe
