"""Normalizing flows, and the densities that they give."""
