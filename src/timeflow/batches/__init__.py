"""The alignment of staining and of genes between batches."""
