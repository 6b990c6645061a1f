"""A quadratic spline's values and derivatives at millions of points, with gradients that fit in memory."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from voxbook.geometry.splines import compute_spline_weights

_CHUNK_SIZE = 2**15  # points at a time on the CPU, whose taps stay in the cache

Orders = list[tuple[int, ...]]
"""Derivatives, each as the axes that it is taken along. 0 is x."""


def evaluate_quadratic_derivatives(coefficients: Tensor, points: Tensor) -> Tensor:
    """The value and the derivatives along `(x, y, z)` at indices `(dim, n)`: `(1 + dim, n)`. Differentiable once.

    An implicit gradient backpropagates to the points dozens of times, and to the coefficients once. So the first path
    is a stored Taylor term, which is fast, and the second recomputes its taps, which needs no memory.
    """
    dim, detached = len(points), points.detach()
    jet = _Derivatives.apply(coefficients, detached, [(), *((axis,) for axis in range(dim))])
    if not (torch.is_grad_enabled() and points.requires_grad):
        return jet
    second_orders: Orders = list(combinations_with_replacement(range(dim), 2))
    second_derivatives = _Derivatives.apply(coefficients.detach(), detached, second_orders)
    for axis, displacement in enumerate(points - detached):
        rows = [second_orders.index((min(axis, other), max(axis, other))) for other in range(dim)]
        jet = jet.addcmul(torch.cat([jet.detach()[1 + axis, None], second_derivatives[rows]]), displacement)
    return jet


class _Derivatives(torch.autograd.Function):
    """`(orders, n)` derivatives at fixed points, which are linear in the coefficients."""

    @staticmethod
    def forward(context: Any, coefficients: Tensor, points: Tensor, orders: Orders) -> Tensor:
        context.saved = coefficients.shape, points, orders
        flat, out = coefficients.flatten(), points.new_empty(len(orders), points.shape[1])
        for chunk, taps, weights in _split_into_chunks(coefficients.shape, points):
            partial: dict[tuple[int, ...], Tensor] = {(): flat[taps]}
            for axis in reversed(range(len(points))):
                keys = {tuple(a for a in order if a >= axis) for order in orders}
                partial = {
                    key: _sum_taps(partial[key[key.count(axis) :]], weights[axis][key.count(axis)]) for key in keys
                }
            out[:, chunk] = torch.stack([partial[order] for order in orders])
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, points, orders = context.saved
        total = output_gradient.new_zeros(shape)
        for chunk, taps, weights in _split_into_chunks(shape, points):
            partial = dict(zip(orders, output_gradient[:, chunk], strict=True))
            for axis in range(len(points)):
                merged: dict[tuple[int, ...], Tensor] = {}
                for key, values in partial.items():
                    rest = key[key.count(axis) :]
                    scattered = torch.stack([weight * values for weight in weights[axis][key.count(axis)]])
                    merged[rest] = merged[rest] + scattered if rest in merged else scattered
                partial = merged
            total.view(-1).index_add_(0, taps.flatten(), partial[()].flatten())
        return total, None, None


def _sum_taps(values: Tensor, weights: list[Tensor]) -> Tensor:
    return (values[0] * weights[0]).addcmul_(values[1], weights[1]).addcmul_(values[2], weights[2])


def _split_into_chunks(shape: torch.Size, points: Tensor) -> Iterator[tuple[slice, Tensor, list[list[list[Tensor]]]]]:
    """Some of the points; their flat taps `(3, ..., n)` in array order; and per axis and derivative, three weights."""
    size = _CHUNK_SIZE if points.device.type == "cpu" else 64 * _CHUNK_SIZE
    for begin in range(0, points.shape[1], size):
        chunk, weights, stride = slice(begin, begin + size), [], 1
        taps = torch.zeros((), dtype=torch.long, device=points.device)
        for position, length in zip(points[:, chunk], reversed(shape), strict=True):
            first, values = compute_spline_weights(position, 2)
            t, one = position - 0.5 - first, torch.ones_like(position)
            weights.append([values, [t - 1, 1 - 2 * t, t], [one, -2 * one, one]])
            taps = torch.stack([taps + (first + tap).clamp(0, length - 1) * stride for tap in range(3)])
            stride *= length
        yield chunk, taps, weights
