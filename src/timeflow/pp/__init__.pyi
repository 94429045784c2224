from ._align import align as align
from ._cell_sizes import cell_sizes as cell_sizes
from ._clean import clean as clean
from ._compensate import compensate as compensate
from ._gate import gate as gate
from ._replay import replay as replay
from ._scale import scale as scale
from ._transform import transform as transform
