from ._count_course import simulated_count_course as simulated_count_course
from ._counts import simulated_counts as simulated_counts
from ._marrow import simulated_marrow as simulated_marrow
from ._public import arabidopsis as arabidopsis
from ._public import mouse_embryo as mouse_embryo
from ._public import thymus as thymus
from ._public import worm_embryo as worm_embryo
from ._time_course import simulated_time_course as simulated_time_course
