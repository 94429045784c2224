"""What an AnnData holds: its values, its design, its steps and the records of its results."""
