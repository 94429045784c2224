"""What is known of channels, dyes, markers and instruments."""
