"""FCS files, tables, sample sheets and panel tables."""
