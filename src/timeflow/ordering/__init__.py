"""TimeFlow: the density, the paths from a root, and the tree of lineages."""
