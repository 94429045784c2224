from . import datasets as datasets
from . import get as get
from . import io as io
from . import metrics as metrics
from . import pl as pl
from . import pp as pp
from . import tl as tl
from .cli import explore as explore
from .io import read as read
from .recipe import Recipe as Recipe
from .recipe import run as run
from .tl.reference import Reference as Reference

__version__: str
