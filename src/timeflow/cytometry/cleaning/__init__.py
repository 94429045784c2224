"""Find the events that are not single, live cells."""
