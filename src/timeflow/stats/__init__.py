"""Tests of genes and of cohorts, and scores of orderings."""
