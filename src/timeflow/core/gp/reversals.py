"""Keep both directions of a capture where neither the graph nor the likelihood tells them apart."""

import numpy as np

from timeflow.core.arrays import Floats, Mask
from timeflow.core.gp.likelihood import State
from timeflow.core.gp.model import Model, Tally
from timeflow.core.gp.variational import improve, places

_MEMBERS = 4
_MOST_TRIED = 12
_STEPS = 8
# A reversal is ruled out if it costs this many nats, and this many more for each of its cells.
_DECISIVE, _DECISIVE_BY_CELL = 3.0, 0.1


def either_way(model: Model, state: State, doubts: Floats) -> tuple[State, Floats]:
    """Make a batch of fits in which each group runs backwards about as often as the graph `doubts` it.

    Also give that share of the fits for each group. It is 0 where the likelihood rules the reversal out.
    """
    n_turned, groups = np.rint(_MEMBERS * np.minimum(doubts, 0.5)), model.cells.groups.cpu().numpy()
    tried = np.argsort(-doubts, kind="stable")[: min(_MOST_TRIED, np.count_nonzero(n_turned))]
    if not len(tried):
        return state, n_turned
    placed, sizes = places(model.cells, state), np.bincount(groups)
    times = placed.summary[:, 0]
    offsets = times - (np.bincount(groups, times) / sizes)[groups]

    def fits(turned: Mask) -> State:
        """Fit the cells as they are, and then with each row of `turned` mirrored."""
        mirrored = np.vstack([times, times - 2 * offsets * turned])
        return model.regress(Tally.of_cells(model.cells.design, mirrored, placed.fates))[0]

    rivals, bounds = improve(model, fits(groups == tried[:, None]), _STEPS, 0)
    stands = np.zeros(len(sizes), bool)
    for member, group in enumerate(tried, start=1):
        # Cells that the captures on both sides hold in place fall back into their order.
        backwards = (offsets * places(model.cells, rivals.take([member])).summary[:, 0])[
            groups == group
        ].sum() < 0
        stands[group] = (
            backwards and bounds[-1, 0] - bounds[-1, member] < _DECISIVE + _DECISIVE_BY_CELL * sizes[group]
        )
    n_turned *= stands
    # Adjacent groups turn in different members.
    turned = (np.arange(_MEMBERS - 1)[:, None] + groups) % (_MEMBERS - 1) < n_turned[groups]
    return fits(turned) if stands.any() else state, n_turned / _MEMBERS
