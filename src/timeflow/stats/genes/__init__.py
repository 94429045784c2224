"""Tests of genes and markers along pseudotime."""
