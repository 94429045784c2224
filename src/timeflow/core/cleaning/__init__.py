"""Tell cells from the other events of one acquisition. Each check returns a mask of the events to drop."""
