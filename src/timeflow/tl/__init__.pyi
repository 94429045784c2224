from ._delorean import delorean as delorean
from ._delorean_draws import delorean_to_arviz as delorean_to_arviz
from ._density import density as density
from ._pseudotime import pseudotime as pseudotime
from ._trends import trends as trends
