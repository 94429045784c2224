"""Recipes: all the choices of a run, as data that a person can edit and that repeats the run."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
