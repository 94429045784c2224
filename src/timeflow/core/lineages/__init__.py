"""Terminal states, the tree that leads to them, and each cell's fate."""
