"""The device's settings and counters."""

import warnings
from collections import Counter

from tests.simulated_cuda.shim import state

GB = 1 << 30


class Device:
    def __init__(self) -> None:
        self.dry = False
        self.capture = None
        """The graph that is being recorded."""
        self.sync_debug_mode = 0
        self.reset()

    def reset(self) -> None:
        """Start counting afresh."""
        self.operators: Counter[str] = Counter()
        """Launches by name. A replay is one, and views and allocations are none."""
        self.sync_causes: Counter[str] = Counter()
        self.graph_captures = 0
        state.peak = state.live

    launches = property(lambda self: self.operators.total())
    host_syncs = property(lambda self: self.sync_causes.total())
    graph_replays = property(lambda self: self.operators["graph replay"])
    live_bytes = property(lambda self: state.live)
    peak_bytes = property(lambda self: state.peak)
    memory_gb = property(
        lambda self: state.capacity / GB, lambda self, size: setattr(state, "capacity", int(size * GB))
    )
    gpus = property(lambda self: state.devices, lambda self, count: setattr(state, "devices", count))

    def sync(self, cause: str) -> None:
        """The host waits for the device."""
        if self.capture:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
        if self.sync_debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        if self.sync_debug_mode == 1:
            warnings.warn(f"called a synchronizing CUDA operation ({cause})", stacklevel=4)
        self.sync_causes[cause] += 1

    def __repr__(self) -> str:
        return (
            f"{self.launches:,} launches, {self.host_syncs:,} host syncs, {self.graph_captures:,} graph captures, "
            f"{self.graph_replays:,} replays, peak {self.peak_bytes / GB:.3f} of {self.memory_gb:g} GB"
        )


device = Device()
