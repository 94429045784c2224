"""Cells that were picked one by one, and so belong to their files, as a short text in a recipe."""

import base64
import zlib

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Mask


def _digest(names: pd.Index) -> str:
    return f"{zlib.crc32(chr(0).join(names.tolist()).encode()):08x}"


def packed(names: pd.Index, picked: Mask) -> str:
    """Spell a choice among the cells of these `names`: a checksum of those, and a bit for each."""
    return f"{_digest(names)}:{base64.b64encode(zlib.compress(np.packbits(picked).tobytes())).decode()}"


def unpacked(names: pd.Index, text: str) -> pd.Index | None:
    """Name the cells, or give None if the text is damaged or is about other cells."""
    digest, _, bits = text.partition(":")
    try:
        flags = zlib.decompressobj().decompress(base64.b64decode(bits), len(names))
    except (ValueError, zlib.error):
        return None
    if digest != _digest(names) or len(flags) != -(-len(names) // 8):
        return None
    return names[np.unpackbits(np.frombuffer(flags, np.uint8), count=len(names)).astype(bool)]
