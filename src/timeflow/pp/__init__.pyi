from ._cell_sizes import cell_sizes as cell_sizes
