"""Numerics: arrays in, arrays or small frozen dataclasses out."""
