"""How every tool reads its input from an AnnData, and checks it."""
