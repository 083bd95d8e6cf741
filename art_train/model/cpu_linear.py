"""Faster linear layers for float32 on x86 CPUs.

torch sends float32 products to MKL, which leaves the wide vector units of AMD processors idle and
is slow on the few rows of a decode step. oneDNN ships in the same wheel and has neither problem.
"""

from __future__ import annotations

import ctypes
import platform
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, context.weight.t(), None), None, None


def _adapted_product(
    rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the layer's output, and the adapter's scaled low-rank rows."""
    low = _product(rows, down, None).mul_(scale)
    return _product(rows, weight, bias).addmm_(low, up.t()), low


class _AdaptedProduct(torch.autograd.Function):
    """One node for the whole layer, so that its two input gradients are summed in place."""

    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor:
        result, low = _adapted_product(rows, weight, bias, down, up, scale)
        context.save_for_backward(rows, low, down, up)
        context.weight, context.scale = weight, scale
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, down, up = context.saved_tensors
        gradient = gradient.contiguous()
        of_low = _product(gradient, up.t(), None).mul_(context.scale)
        of_rows = None
        if context.needs_input_grad[0]:
            of_rows = _product(gradient, context.weight.t(), None).addmm_(of_low, down)
        of_down = _product(of_low.t(), rows.t(), None)
        of_up = _product(low.t(), gradient.t(), None).t()
        return of_rows, of_down, of_up, None, None, None


def _frozen_forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if inputs.requires_grad:
        result: Tensor = _FrozenProduct.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
        return result
    return _product(inputs, weight, bias)


def _lora_forward(
    layer: lora.Linear, base: nn.Linear, down: Tensor, up: Tensor, scale: float, inputs: Tensor
) -> Tensor:
    """PEFT's sum without its per-call bookkeeping, which costs as much as a decode's arithmetic."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    result: Tensor
    if layer.disable_adapters:
        result = base.forward(rows)
    elif torch.is_grad_enabled():
        result = _AdaptedProduct.apply(rows, down, up, base.weight, base.bias, scale)  # type: ignore[no-untyped-call]
    else:
        result, _ = _adapted_product(rows, base.weight, base.bias, down, up, scale)
    return result.view(*inputs.shape[:-1], -1)


def _kernel_works() -> bool:
    """The operator is private to torch, so it has to prove itself."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    matrix = torch.arange(12.0).view(3, 4)
    try:
        return torch.equal(_product(matrix.t(), matrix.t(), None), matrix.t() @ matrix)
    except (AttributeError, RuntimeError):
        return False


def _reuse_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so each pass would fault them all in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas give memory back whatever the threshold.


def accelerate(model: nn.Module) -> None:
    """Swap in the faster forward functions. The parameters stay PEFT's, and so does saving."""
    weight = next(model.parameters())
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not _kernel_works():
        return
    _reuse_freed_memory()
    layer: Any
    for layer in model.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            forward = partial(_frozen_forward, layer.weight, layer.bias)
        elif type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
            (name,) = layer.active_adapters
            down, up = (part[name].get_parameter("weight") for part in (layer.lora_A, layer.lora_B))
            forward = partial(_lora_forward, layer, layer.base_layer, down, up, layer.scaling[name])
        else:
            continue
        vars(layer)["forward"] = forward
