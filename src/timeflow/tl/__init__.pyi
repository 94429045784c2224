import timeflow.cohort

from ._delorean import delorean as delorean
from ._delorean_draws import delorean_to_arviz as delorean_to_arviz
from ._density import density as density
from ._drivers import drivers as drivers
from ._embed import embed as embed
from ._lineages import lineages as lineages
from ._lineages import rename_lineages as rename_lineages
from ._modules import modules as modules
from ._pseudotime import pseudotime as pseudotime
from ._trends import trends as trends

compare = timeflow.cohort.compare
project = timeflow.cohort.project
project_files = timeflow.cohort.project_files
