"""What the makers' data sheets say of common GPUs. These are peaks, not measurements."""

import re
from dataclasses import dataclass

# Bytes per second in one direction, over 16 lanes.
PCIE_3 = 15.75e9
PCIE_4 = 31.5e9
PCIE_5 = 63e9
NVLINK_C2C = 450e9


@dataclass(frozen=True)
class Card:
    name: str
    peak_flops: float  # bf16 with fp32 accumulation, without sparsity
    memory_gb: int  # as sold; CUDA can use a little less
    memory_bytes_per_second: float
    bus_bytes_per_second: float  # to the host, in one direction
    architecture: str = ""  # as compilers name it
    multiprocessors: int | None = None


CARDS = (
    # These three have no units for bf16, so their peaks are those of fp32.
    Card("T4", 8.1e12, 16, 320e9, PCIE_3, "sm_75", 40),
    Card("V100", 14e12, 16, 900e9, PCIE_3, "sm_70", 80),
    Card("V100 32GB", 14e12, 32, 900e9, PCIE_3, "sm_70", 80),
    Card("RTX 3090", 71e12, 24, 936e9, PCIE_4, "sm_86", 82),
    Card("RTX 3090 Ti", 80e12, 24, 1008e9, PCIE_4, "sm_86", 84),
    Card("RTX 4080", 97.5e12, 16, 717e9, PCIE_4, "sm_89", 76),
    Card("RTX 4090", 165.2e12, 24, 1008e9, PCIE_4, "sm_89", 128),
    Card("RTX 5090", 209.5e12, 32, 1792e9, PCIE_5, "sm_120", 170),
    Card("RTX A5000", 111.1e12, 24, 768e9, PCIE_4, "sm_86", 64),
    Card("RTX A6000", 154.8e12, 48, 768e9, PCIE_4, "sm_86", 84),
    Card("RTX 6000 Ada", 364e12, 48, 960e9, PCIE_4, "sm_89", 142),
    Card("A10", 125e12, 24, 600e9, PCIE_4, "sm_86", 72),
    Card("A10G", 70e12, 24, 600e9, PCIE_4, "sm_86", 80),
    Card("A30", 165e12, 24, 933e9, PCIE_4, "sm_80", 56),
    Card("A40", 149.7e12, 48, 696e9, PCIE_4, "sm_86", 84),
    Card("A100", 312e12, 80, 2039e9, PCIE_4, "sm_80", 108),
    Card("A100 40GB", 312e12, 40, 1555e9, PCIE_4, "sm_80", 108),
    Card("A800", 312e12, 80, 2039e9, PCIE_4, "sm_80", 108),
    Card("L4", 121e12, 24, 300e9, PCIE_4, "sm_89", 58),
    Card("L40", 181e12, 48, 864e9, PCIE_4, "sm_89", 142),
    Card("L40S", 362e12, 48, 864e9, PCIE_4, "sm_89", 142),
    Card("H20", 148e12, 96, 4000e9, PCIE_5, "sm_90", 78),
    Card("H100", 989e12, 80, 3350e9, PCIE_5, "sm_90", 132),
    Card("H100 PCIe", 756e12, 80, 2000e9, PCIE_5, "sm_90", 114),
    Card("H100 NVL", 835e12, 94, 3900e9, PCIE_5, "sm_90", 132),
    Card("H200", 989e12, 141, 4800e9, PCIE_5, "sm_90", 132),
    Card("H200 NVL", 835e12, 141, 4800e9, PCIE_5, "sm_90", 132),
    Card("GH200", 989e12, 96, 4000e9, NVLINK_C2C, "sm_90", 132),
    Card("B200", 2250e12, 180, 7700e9, PCIE_5, "sm_100", 148),
    Card("MI250", 181e12, 64, 1638e9, PCIE_4, "gfx90a", 104),  # each of its two dies is a device
    Card("MI300X", 1307e12, 192, 5300e9, PCIE_5, "gfx942", 304),
)

# These carry the name of a card, but only a part of its speed.
_CUT_DOWN = {"laptop", "mig"}


def find_card(device_name: str | None) -> Card | None:
    """The card that CUDA calls `device_name`, such as `NVIDIA A100-SXM4-40GB`; None if it is not listed."""
    words = _words(device_name or "")
    if words & _CUT_DOWN:
        return None
    matches = (card for card in CARDS if _words(card.name) <= words)
    return max(matches, key=lambda card: len(card.name), default=None)


def has_float8(architecture: str) -> bool:
    """AMD's cards report a CUDA capability too, which says nothing of this: an MI250's is 9.0."""
    if architecture.startswith("gfx"):
        return architecture.startswith(("gfx94", "gfx95", "gfx12"))
    return int(architecture.removeprefix("sm_")) >= 89


def has_bf16(architecture: str) -> bool:
    return architecture.startswith("gfx") or int(architecture.removeprefix("sm_")) >= 80


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
