import numpy as np
from staining import error, marrow

from timeflow.batches.alignment import PopulationMoves


def test_the_blend_is_a_weighted_mean_of_each_populations_move():
    anchors = [marrow(0).X, 1.1 * marrow(1).X]
    fitted, cells = PopulationMoves.of(anchors), 1.3 * marrow(2, 300).X
    partition = fitted.partition
    squares = (((cells - partition.low) / partition.span)[:, None] - partition.centres).astype(float) ** 2
    excess = squares.sum(axis=2) - squares.sum(axis=2).min(axis=1, keepdims=True)
    weights = np.maximum(np.exp(-excess / (2 * fitted.variance)) - 0.01, 0)
    moves = [
        [
            np.interp(*marker)
            for marker in zip(cells.T, partition.knots, fitted.moves[1, population], strict=True)
        ]
        for population in fitted.populations
    ]
    plain = cells + np.einsum("ck,kmc->cm", weights / weights.sum(axis=1, keepdims=True), moves)
    assert error(plain, cells) > 0.01
    fitted.apply(cells, 1)
    np.testing.assert_allclose(cells, plain, atol=1e-4)


def test_anchors_that_differ_by_chance_hardly_move():
    cells = marrow(2).X
    moved = cells.copy()
    PopulationMoves.of([marrow(0).X, marrow(1).X]).apply(moved, 0)
    assert error(moved, cells) < 0.003
