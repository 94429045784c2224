"""From a cytometer's files to cells that can be ordered."""
