from ._capture_times import capture_times as capture_times
from ._convergence import convergence as convergence
from ._profiles import profiles as profiles
from ._roughness import roughness as roughness
