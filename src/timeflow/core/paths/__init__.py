"""Shortest paths from the root, and the pseudotimes measured along them."""
