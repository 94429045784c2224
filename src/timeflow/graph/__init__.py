"""Neighbours, graphs and walks."""
