"""A stand-in for a GPU, which finds operations that mix devices. It computes on the CPU, and covers forward passes."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cuda", 0)
_TRANSFERS = {"to", "cpu", "cuda", "copy_", "as_tensor", "tensor"}
_INDEXING = {"__getitem__", "__setitem__"}  # a tensor on a GPU accepts indices on the CPU


def is_on_device(value):
    return isinstance(value, Tensor) and vars(value).get("is_simulated", False)


def is_device_argument(value):
    return isinstance(value, str | torch.device) and str(value).startswith(("cpu", "cuda"))


class SimulatedDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        leaves = tree_leaves((args, kwargs := kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_simulated = any(map(is_on_device, tensors))
        if is_simulated and name in ("device", "is_cpu", "is_cuda"):
            return {"device": DEVICE, "is_cpu": False, "is_cuda": True}[name]
        if is_simulated and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("cannot convert a tensor on the simulated device to NumPy")
        has_host_tensor = any(tensor.ndim and not is_on_device(tensor) for tensor in tensors)
        may_mix = name in _TRANSFERS or name.startswith("new_") or name.endswith("_as")
        if is_simulated and has_host_tensor and not may_mix and not (name in _INDEXING and is_on_device(args[0])):
            raise RuntimeError(f"{name} got tensors on two devices")
        if requested := [leaf for leaf in leaves if is_device_argument(leaf)]:
            is_simulated = str(requested[0]).startswith("cuda")
            args, kwargs = tree_map(lambda leaf: "cpu" if is_device_argument(leaf) else leaf, (args, kwargs))
        elif name in ("cpu", "cuda"):
            function, is_simulated = Tensor.cpu, name == "cuda"
        elif name == "to" or name.startswith("new_") or name.endswith("_as") or name == "copy_":
            is_simulated = is_on_device(tensors[-1 if name == "to" else 0])
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and any(result is one and is_on_device(one) != is_simulated for one in tensors):
            result = result.clone()
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                leaf.is_simulated = is_simulated
        return result
