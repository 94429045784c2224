"""Densities from normalizing flows."""
