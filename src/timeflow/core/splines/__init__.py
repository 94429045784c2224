"""Smooth curves along pseudotime: cells are summarised in bins, and all features are fitted together."""
