"""Selection of the device and the floating-point precision of a network."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from voxbook.base.errors import InputError
from voxbook.base.memory import get_memory_limit

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def list_devices() -> list[str]:
    """Return the names of all GPUs, or `["cpu"]` if there is none."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


def get_device(name: str) -> torch.device:
    available = dict.fromkeys(["cpu", *list_devices()])
    indexed_name = "cuda:0" if name == "cuda" else name
    if indexed_name not in available:
        raise InputError(f"device must be one of {', '.join(available)}, got {name!r}")
    return torch.device(indexed_name)


def choose_precision(device: torch.device, name: str, training: bool) -> torch.dtype:
    """Resolve `name` to a dtype. `"auto"` is half precision if the hardware has it.

    Training excludes float16, whose gradients underflow.
    """
    if name == "auto" and device.type == "cuda":
        training_name = "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float32"
        name = training_name if training else "float16"
    elif name == "auto":
        name = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    choices = [choice for choice in _PRECISIONS if not training or choice != "float16"]
    if name not in choices:
        raise InputError(f"precision must be one of auto, {', '.join(choices)}, got {name!r}")
    return _PRECISIONS[name]


def enable_autocast(precision: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, precision, enabled=precision != torch.float32)


def get_device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else get_memory_limit()


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(f"the GPU is out of memory: {advice}") from None


def move_network(network: nn.Module, device: torch.device) -> None:
    """Move `network` in place. On the CPU, the channels-last layout avoids a reorder around every convolution."""
    layout = torch.channels_last_3d if device.type == "cpu" else torch.contiguous_format
    network.to(device, memory_format=layout)  # type: ignore[call-overload]
