"""RMS norms and gated MLPs with a leaner backward pass, for float32 on a CPU.

Model families name these layers alike and still differ, so a layer is replaced only if the
replacement gives its results.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MAGNITUDES = (1e-3, 1.0, 1e3)
"""Of a probe's rows: an epsilon shows in the small one, and a clamp in the large."""


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        factor: Tensor = length.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(inputs, weight, factor)
        return (inputs * factor).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight, factor = context.saved_tensors
        weighted = (gradient * weight).mul_(factor)
        along = (weighted * inputs).mean(dim=-1, keepdim=True).mul_(factor.square())
        return weighted.addcmul_(inputs, along, value=-1), None, None


class _Gate(torch.autograd.Function):
    """Keeps the two derivatives, where autograd would keep three tensors of that width."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        opening = nn.functional.silu(gate)
        context.save_for_backward(torch.ops.aten.silu_backward(up, gate), opening)
        return opening * up

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient * derivative for derivative in context.saved_tensors)


def _norm(layer: Any, inputs: Tensor) -> Any:
    return _Norm.apply(inputs, layer.weight, layer.variance_epsilon)  # type: ignore[no-untyped-call]


def _mlp(layer: Any, inputs: Tensor) -> Any:
    return layer.down_proj(_Gate.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))  # type: ignore[no-untyped-call]


_Forward = Callable[[Any, Tensor], Any]


def _forward(fused: _Forward, layer: Any, inputs: Tensor) -> Any:
    return (fused if torch.is_grad_enabled() else type(layer).forward)(layer, inputs)


def _candidate(layer: Any) -> tuple[_Forward, tuple[int, ...]] | None:
    """Return what might replace the layer's forward function, and the shape of a token's input."""
    if hasattr(layer, "variance_epsilon") and isinstance(getattr(layer, "weight", None), Tensor):
        return None if layer.weight.requires_grad else (_norm, layer.weight.shape)
    # A probe would make quantised layers repack their weights.
    weights = [getattr(getattr(layer, name, None), "weight", None) for name in _PROJECTIONS]
    if all(type(weight) is nn.Parameter for weight in weights):
        return _mlp, layer.gate_proj.weight.shape[1:]
    return None


@torch.no_grad()
def _agrees(layer: Any, fused: _Forward, shape: tuple[int, ...]) -> bool:
    row = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    inputs = torch.stack([row * magnitude for magnitude in _MAGNITUDES])[None]
    try:
        expected = layer.forward(inputs)
        errors = (fused(layer, inputs) - expected).norm(dim=-1) / expected.norm(dim=-1)
    except Exception:  # A model's code may reject the probe in any way at all.
        return False
    return bool(errors.max() < 1e-5)


def fuse(model: nn.Module) -> None:
    weight = next(model.parameters())
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return
    for layer in model.modules():
        if (candidate := _candidate(layer)) is None or "forward" in vars(layer):
            continue
        if len(inspect.signature(layer.forward).parameters) == 1 and _agrees(layer, *candidate):
            vars(layer)["forward"] = partial(_forward, candidate[0], layer)
