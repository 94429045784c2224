"""Find and remove differences in staining between batches."""
