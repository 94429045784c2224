"""Test which features go with time or with a fate, although both were estimated from those features."""
