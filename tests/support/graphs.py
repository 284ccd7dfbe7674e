"""A CUDA graph's rules, on any device: the recorded operators run again on the same memory, and no Python runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These wait for the device.
_FORBIDDEN = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal")


class Operators(TorchDispatchMode):
    """Records every torch operator that runs, with its arguments and output."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, output))
        return output


class Recorder:
    """Stands in for CUDA graph capture. It fails on any operator that a real graph could not record."""

    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, work):
        with Operators() as recorded:
            result = work()
        for operator, args, _, _ in recorded.calls:
            name = operator.overloadpacket.__name__
            by_mask = name.startswith("index") and any(
                getattr(argument, "dtype", None) == torch.bool for argument in tree_leaves(args[1])
            )
            assert name not in _FORBIDDEN, name
            assert not by_mask, name
            assert not (name == "lift_fresh" and args[0].dim()), "a tensor is made from Python's values"
        self.captures += 1

        def replay():
            self.replays += 1
            for operator, args, kwargs, output in recorded.calls:
                if not operator.is_view:
                    for old, new in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                        if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                            old.copy_(new)
            return result

        return replay
