"""The genes that mark the cell cycle, and whether they are what changes along a stretch of cells.

The lists are those that scanpy and Seurat score (Tirosh et al. 2016), with the cyclins and a few other
standard markers. Renamed genes go by both names. Mouse symbols differ only in their case.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from timeflow.numerics.arrays import Floats, Mask

CELL_CYCLE = "cell cycle"
_S = """
    ATAD2 BLM BRIP1 CASP8AP2 CCNE1 CCNE2 CDC45 CDC6 CDCA7 CENPU MLF1IP CHAF1B CLSPN DSCC1 DTL E2F8 EXO1 FEN1
    GINS2 GMNN HELLS MCM2 MCM4 MCM5 MCM6 MSH2 NASP PCLAF KIAA0101 2810417H13RIK PCNA POLA1 POLD3 PRIM1 RAD51
    RAD51AP1 RFC2 RPA2 RRM1 RRM2 SLBP TIPIN TK1 TYMS UBR7 UHRF1 UNG USP1 WDR76
"""
_G2M = """
    ANLN ANP32E AURKA AURKB BIRC5 BUB1 CBX5 CCNA2 CCNB1 CCNB2 CDC20 CDC25C CDCA2 CDCA3 CDCA8 CDK1 CDKN3 CENPA
    CENPE CENPF CKAP2 CKAP2L CKAP5 CKS1B CKS2 CTCF DLGAP5 ECT2 G2E3 GAS2L3 GTSE1 HJURP HMGB2 HMMR JPT1 HN1
    KIF11 KIF20B KIF23 KIF2C LBR MKI67 NCAPD2 NDC80 NEK2 NUF2 NUSAP1 PIMREG FAM64A PLK1 PRC1 PSRC1 PTTG1
    RANGAP1 SMC4 TACC3 TMPO TOP2A TPX2 TTK TUBB4B UBE2C
"""
FEWEST_GENES = 3
_LEADING = 5
_RIVALS = 2 / 3  # Cells that mature also stop dividing, but other genes then change more.
_CURE = (
    'tf.tl.pseudotime(ignore="cell cycle") keeps it from steering, best with all progenitors as the root. '
    "Leave out sc.pp.regress_out, which can reverse the order. To study the cycle itself, pass loop=True."
)


def phase_genes(names: Sequence[str] | pd.Index) -> Mask:
    """Flag the genes of S phase in one row, and those of G2 and M in another."""
    symbols = pd.Index(names).astype(str).str.upper()
    return np.array([symbols.isin(genes.split()) for genes in (_S, _G2M)])


def led_by_cycle(change: Floats, names: Sequence[str] | pd.Index) -> str:
    """Give the evidence and the cure, if the cycle's leading genes `change` about as much as any others.

    `change` is each gene's variance between stages, on a log scale.
    """
    known, change = np.logical_or(*phase_genes(names)), np.nan_to_num(change)
    if known.sum() < FEWEST_GENES:
        return ""
    ranked = np.argsort(-change, kind="stable")
    own, others = (ranked[side[ranked]][: min(_LEADING, known.sum())] for side in (known, ~known))
    if change[own].sum() <= _RIVALS * change[others].sum():
        return ""
    leading = ", ".join(str(names[i]) for i in own[:FEWEST_GENES])
    return f"{leading} are among the genes that change most. {_CURE}"
