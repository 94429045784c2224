"""The flow that Liarou et al. trained, as a baseline.

Ten affine couplings, each with a shift and a scale network 256 wide. Adamax at 0.001 in batches of 512,
a 70/30 split in row order, and a stop after 15 epochs without gain.
"""

import copy
import math

import numpy as np
import torch
from torch import nn


def network(inputs, outputs, *last):
    return nn.Sequential(
        nn.Linear(inputs, 256),
        nn.LeakyReLU(),
        nn.Linear(256, 256),
        nn.LeakyReLU(),
        nn.Linear(256, outputs),
        *last,
    )


class PaperFlow(nn.Module):
    def __init__(self, n_markers):
        super().__init__()
        self.kept = (n_markers + 1) // 2
        moved = n_markers - self.kept
        self.shifts = nn.ModuleList(network(self.kept, moved) for _ in range(10))
        self.scales = nn.ModuleList(network(self.kept, moved, nn.Tanh()) for _ in range(10))

    def forward(self, cells):
        volume = 0
        for shift, scale in zip(self.shifts, self.scales, strict=True):
            kept, moved = cells[:, : self.kept], cells[:, self.kept :]
            log_scale = scale(kept)
            cells = torch.cat([kept, (moved - shift(kept)) / log_scale.exp()], dim=1).flip(1)
            volume -= log_scale.sum(1)
        return volume - 0.5 * (cells**2 + math.log(2 * math.pi)).sum(1)

    def fit(self, values):
        cells = torch.tensor(values)
        train, held_out = cells.tensor_split([int(0.7 * len(cells))])
        optimizer = torch.optim.Adamax(self.parameters(), lr=1e-3)
        history, best = [], None
        while not history or len(history) - np.argmax(history) <= 15:
            for batch in train[torch.randperm(len(train))].split(512):
                optimizer.zero_grad()
                (-self(batch).mean()).backward()
                optimizer.step()
            history.append(self.score_samples(held_out.numpy()).mean())
            if history[-1] == max(history):
                best = copy.deepcopy(self.state_dict())
        self.load_state_dict(best)
        return self

    def score_samples(self, values):
        with torch.no_grad():
            return self(torch.tensor(values)).numpy()
