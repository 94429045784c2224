"""What we know of instruments, channels, dyes and markers."""
