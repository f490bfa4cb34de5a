"""How much memory this process holds."""

import re
import sys
from pathlib import Path

from steadyrun import console

_LINUX_STATUS = Path("/proc/self/status")


def memory_stats() -> dict[str, int]:
    """This process's memory, in bytes.

    `resident` and `peak_resident` are main memory, on Linux and macOS. With an accelerator,
    `allocated`, `reserved` and `peak_allocated` are the current device's; MPS keeps no peak.

    >>> stats = memory_stats()
    >>> 0 < stats["resident"] <= stats["peak_resident"]
    True
    """
    return _accelerator_memory() | _main_memory()


def log_memory(tag: str = "") -> dict[str, int]:
    """Log `memory_stats` as one line, on rank 0, and return them.

    >>> stats = log_memory("after forward")
    """
    stats = memory_stats()
    figures = (f"{name.replace('_', ' ')} {size / 2**20:,.0f} MiB" for name, size in stats.items())
    console.info("%s: %s", f"Memory ({tag})" if tag else "Memory", ", ".join(figures))
    return stats


def _accelerator_memory() -> dict[str, int]:
    torch = sys.modules.get("torch")  # if it was never imported, it holds nothing
    if torch is None or not torch.accelerator.is_available():
        return {}
    kind = torch.accelerator.current_accelerator().type
    module = torch.get_device_module(kind)
    if kind == "mps":
        allocated, reserved = module.current_allocated_memory(), module.driver_allocated_memory()
        return {"allocated": allocated, "reserved": reserved}
    return {
        "allocated": module.memory_allocated(),
        "reserved": module.memory_reserved(),
        "peak_allocated": module.max_memory_allocated(),
    }


def _main_memory() -> dict[str, int]:
    if sys.platform == "win32":
        return {}
    import resource

    import psutil

    status = _LINUX_STATUS.read_bytes() if _LINUX_STATUS.exists() else b""
    sizes = {name: int(kib) * 1024 for name, kib in re.findall(rb"(Vm\w+):\s*(\d+) kB", status)}
    resident = sizes.get(b"VmRSS") or psutil.Process().memory_info().rss
    # Second choice, because on Linux `ru_maxrss` starts from the peak of the parent process.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = sizes.get(b"VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {"resident": resident, "peak_resident": max(peak, resident)}
