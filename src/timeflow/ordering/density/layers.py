"""The layers of a Real NVP, each beside its gradient.

Cells are columns. A layer gives the mapped cells, each one's log determinant, and a `Backward` function.
The maps take NumPy's arrays or torch's, as `xp` says. The gradients are written out for NumPy, since at
this size autograd spends most of its time on bookkeeping.
"""

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from timeflow.numerics.arrays import Floats

Array: TypeAlias = Any
Weights: TypeAlias = Mapping[str, Array]
Backward: TypeAlias = Callable[[Floats, Weights], Floats]
"""Takes the gradient of the summed log density at a layer's output, and gives that at its input. It writes
the gradients of the layer's weights into its second argument."""

_TAIL = 4  # In standard deviations. zuko's splines act up to 5.
_WARP_STEPS, _WARP_SLOPE = 6, 0.4
_COUPLINGS, _WIDTH = 4, 48
_STACKS = ("mixing", "first", "first_bias", "second", "second_bias", "last", "last_bias")


def warp_weights(n_features: int) -> dict[str, Floats]:
    """Start a :func:`warp` that is nearly straight."""
    shape = _WARP_STEPS, n_features
    return {
        "warp.log_height": np.full(shape, math.log(2 / _WARP_STEPS)),
        "warp.log_slope": np.full(shape, math.log(1.5)),
        "warp.centre": np.linspace(-1.5, 1.5, _WARP_STEPS)[:, None] + np.zeros(shape),
    }


def warp(xp: ModuleType, weights: Weights, cells: Array) -> tuple[Array, Array, Callable[..., None]]:
    """Squeeze each marker's far tails, and then map it by x ↦ 0.4·x + Σ a·tanh(b·(x − c)).

    This takes the two or three peaks that a marker usually has, which affine layers learn only slowly.
    """
    scaled = cells / _TAIL
    squeezed = _TAIL * xp.asinh(scaled)
    height, slope = xp.exp(weights["warp.log_height"]), xp.exp(weights["warp.log_slope"])
    offsets = squeezed - weights["warp.centre"][..., None]
    offsets *= slope[..., None]
    steps = xp.tanh(offsets)
    rises = 1 - steps * steps
    derivative = _WARP_SLOPE + xp.einsum("sf,sfc->fc", height * slope, rises)

    def backward(gradient: Floats, into: Weights) -> None:
        inverse = 1 / derivative
        by_rises = slope * np.vecdot(rises, inverse)
        by_offsets = steps * inverse
        by_offsets *= -2 * slope[..., None]
        by_offsets += gradient
        by_offsets *= rises
        into["warp.log_height"][:] = height * (np.vecdot(steps, gradient) + by_rises)
        into["warp.log_slope"][:] = height * (np.vecdot(by_offsets, offsets) + by_rises)
        into["warp.centre"][:] = -height * slope * _row_sums(by_offsets)

    warped = _WARP_SLOPE * squeezed + xp.einsum("sf,sfc->fc", height, steps)
    return warped, xp.log(derivative / xp.sqrt(1 + scaled * scaled)).sum(0), backward


def real_nvp_weights(n_features: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Start a :func:`real_nvp` that only reorders the markers. The couplings' weights are stacked."""
    kept, moved = (n_features + 1) // 2, n_features // 2
    # A shuffle and then a flip: every two couplings move each marker.
    orders = [
        np.arange(n_features)[::-1] if layer % 2 else rng.permutation(n_features)
        for layer in range(_COUPLINGS)
    ]
    stacks = (
        np.eye(n_features)[orders],
        rng.normal(0, kept**-0.5, (_COUPLINGS, kept, _WIDTH)),
        rng.normal(0, 0.3, (_COUPLINGS, _WIDTH)),
        rng.normal(0, _WIDTH**-0.5, (_COUPLINGS, _WIDTH, _WIDTH)),
        np.zeros((_COUPLINGS, _WIDTH)),
        np.zeros((_COUPLINGS, _WIDTH, 2 * moved)),
        np.zeros((_COUPLINGS, 2 * moved)),
    )
    return {f"joint.{name}": stack for name, stack in zip(_STACKS, stacks, strict=True)}


def real_nvp(xp: ModuleType, weights: Weights, cells: Array) -> tuple[Array, Callable[[Weights], Floats]]:
    """Give log densities by affine couplings (Dinh et al. 2017), each after a learned linear mixing."""
    mixing = weights["joint.mixing"]
    log_volume, backwards = xp.linalg.slogdet(mixing)[1].sum(), []
    for layer in range(len(mixing)):
        cells, log_scale, back = _coupling(xp, weights, layer, cells)
        log_volume = log_volume + log_scale
        backwards.append(back)

    def backward(into: Weights) -> Floats:
        gradient = -cells
        for back in reversed(backwards):
            gradient = back(gradient, into)
        into["joint.mixing"][:] += cells.shape[1] * np.linalg.inv(mixing).mT
        return gradient

    return log_volume + log_normal(cells), backward


def log_normal(cells: Array) -> Array:
    """Give the log density of the standard normal distribution."""
    return -0.5 * ((cells * cells).sum(0) + len(cells) * math.log(2 * math.pi))


def _coupling(xp: ModuleType, weights: Weights, layer: int, cells: Array) -> tuple[Array, Array, Backward]:
    """Mix the markers, and then shift and scale the second half by a network of the first."""
    mixing, n_kept = weights["joint.mixing"][layer], (len(cells) + 1) // 2
    mixed = mixing.T @ cells
    kept, moved = mixed[:n_kept], mixed[n_kept:]
    hidden, first = _dense(xp, weights, "joint.first", layer, kept, silu=True)
    hidden, second = _dense(xp, weights, "joint.second", layer, hidden, silu=True)
    output, last = _dense(xp, weights, "joint.last", layer, hidden, silu=False)
    shift, log_scale = output[: len(moved)], xp.tanh(output[len(moved) :])
    scale = xp.exp(log_scale)
    scaled = moved * scale

    def backward(gradient: Floats, into: Weights) -> Floats:
        by_kept, by_moved = gradient[:n_kept], gradient[n_kept:]
        by_output = np.concat([by_moved, (by_moved * scaled + 1) * (1 - log_scale * log_scale)])
        by_kept += first(second(last(by_output, into), into), into)
        by_moved *= scale
        np.matmul(cells, gradient.T, out=into["joint.mixing"][layer])
        return mixing @ gradient

    return xp.concat([kept, shift + scaled]), log_scale.sum(0), backward


def _dense(
    xp: ModuleType, weights: Weights, name: str, layer: int, inputs: Array, *, silu: bool
) -> tuple[Array, Backward]:
    """Apply an affine map, and if asked SiLU: x·sigmoid(x) = h·(1 + tanh h), with h = x/2."""
    matrix, bias, factor = weights[name][layer], weights[f"{name}_bias"][layer], 0.5 if silu else 1
    matrix = factor * matrix
    outputs = half = matrix.T @ inputs
    half += factor * bias[:, None]
    if silu:
        gate = 1 + xp.tanh(half)
        outputs = half * gate

    def backward(gradient: Floats, into: Weights) -> Floats:
        if silu:
            gradient *= (2 - gate) * outputs + gate
        into[name][layer] = factor * (inputs @ gradient.T)
        into[f"{name}_bias"][layer] = factor * _row_sums(gradient)
        return matrix @ gradient

    return outputs, backward


def _row_sums(values: Floats) -> Floats:
    return values @ np.ones(values.shape[-1], values.dtype)  # Twice as fast as sum.
