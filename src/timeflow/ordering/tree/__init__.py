"""The tree of lineages, as the consensus of a forest."""
