"""Tests of groups of samples."""
