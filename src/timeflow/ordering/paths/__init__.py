"""Shortest paths along the density, and the times that they give."""
