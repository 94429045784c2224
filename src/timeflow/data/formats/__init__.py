"""The schema and version of all that is stored, and the migrations between versions."""
