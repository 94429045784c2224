"""A page on which to see the cells, and to make a recipe by drawing. It needs the extra ``explore``."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
