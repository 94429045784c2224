"""The ways in which users point at cells."""
