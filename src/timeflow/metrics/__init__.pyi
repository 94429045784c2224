from ._ordering import entropy as entropy
from ._ordering import marker_correlation as marker_correlation
from ._ordering import ordering as ordering
from ._precocity import precocity as precocity
from .smoothness import roughness as roughness
