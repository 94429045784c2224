"""Curves along pseudotime, and the placement of cells on them."""
