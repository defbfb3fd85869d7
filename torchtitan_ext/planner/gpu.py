"""The GPU that a job is planned for: detected, or described by the user. Imports no torch."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cached_property

from torchtitan_ext.errors import UserError
from torchtitan_ext.kernels.twins import TWINS
from torchtitan_ext.machine.cards import CARDS, Card, find_card, has_bf16, has_float8, near_misses, sizes_sold
from torchtitan_ext.machine.gpus import refuse_unusable_gpus
from torchtitan_ext.machine.pcie import Link, slowest_link
from torchtitan_ext.machine.sizes import GIB

_CUBLAS_BYTES, _LARGE_CUBLAS_BYTES = 8320 * 2**10, 32 * 2**20

_SOLD_SHARE = 0.98  # of a card's nominal memory, which CUDA can use
_SOLD_SHARE_WITH_ECC = 0.93  # these keep their check bits in the same memory
_ECC_CARDS = ("T4", "A10", "A10G", "A40", "L4", "L40", "L40S")
_DRIVER_BYTES = 0.4 * GIB  # the least that a card keeps for itself, which is more than that share of a small one

# It has a process of its own, so that the launcher loads neither torch nor CUDA.
_PROBE = """
import importlib.util, json, os, sys, torch
from torchtitan_ext.machine.device import capacity_bytes, device_name, has_bf16_units, has_float8_matmul, select_device
from torchtitan_ext.machine.device import device_architecture, multiprocessor_count, pci_bus_id
from torchtitan_ext.kernels.twins import wanted_twins
device, failed = select_device(sys.argv[1], 0), []
if twins := wanted_twins("auto", device.type):
    from torchtitan_ext.training.selfcheck.choice import Sizes, find_faults
    failed = list(find_faults(twins, device, "bfloat16", Sizes()))
    # The twins of a delta net and of experts take minutes to try. They need Triton, as swiglu does.
    failed += ["short_conv", "experts"] if "swiglu" in failed else []
    if "swiglu" in failed or not importlib.util.find_spec("fla"):
        failed.append("gated_delta_rule")
count = 0 if device.type == "cpu" else torch.accelerator.device_count()
facts = device_name(device), capacity_bytes(device), has_float8_matmul(device), failed, has_bf16_units(device)
bus_ids = [pci_bus_id(torch.device(device.type, index)) for index in range(count)]
print(json.dumps([bus_ids, *facts, device_architecture(device), multiprocessor_count(device)]), flush=True)
os._exit(0)  # autograd's thread may still be letting go of its tensors, and would abort a shutdown
"""


@dataclass(frozen=True)
class GPU:
    memory_bytes: int
    name: str | None = None
    has_float8: bool = True
    failed_twins: frozenset[str] = frozenset()  # of a GPU that is here, or too old for them
    has_bf16: bool = True
    architecture: str = ""
    multiprocessors: int | None = None
    link: Link | None = None  # as found, for a GPU that is here
    # The user's own figures, which take the place of a data sheet's and of measured ones.
    peak_flops: float | None = None
    memory_bytes_per_second: float | None = None

    @classmethod
    def named(cls, name: str, memory_bytes: int | None = None) -> "GPU":
        """A listed card. `memory_bytes` takes the place of its memory, and chooses between two sizes of it."""
        if (card := find_card(name, memory_bytes or 0)) is None:
            raise UserError(f"--gpu: the card {name!r} is not known. {_advice_on_card(name)}")
        share, sold_bytes = _SOLD_SHARE_WITH_ECC if card.name in _ECC_CARDS else _SOLD_SHARE, card.memory_gb * GIB
        memory_bytes = memory_bytes or int(min(sold_bytes * share, sold_bytes - _DRIVER_BYTES))
        return cls(memory_bytes, card.name, multiprocessors=card.multiprocessors).with_architecture(card.architecture)

    def with_architecture(self, architecture: str) -> "GPU":
        """This GPU with the abilities of that architecture."""
        is_recent = has_bf16(architecture)
        failed_twins = frozenset(() if is_recent else TWINS) - {"projection"}  # that one is plain matmuls
        return replace(
            self,
            architecture=architecture,
            has_float8=has_float8(architecture),
            has_bf16=is_recent,
            failed_twins=failed_twins,
        )

    @cached_property
    def card(self) -> Card | None:
        """Its data sheet, if it is listed."""
        return find_card(self.name, self.memory_bytes)

    def cublas_bytes(self, is_deterministic: bool) -> int:
        """torch keeps a workspace for the thread of forward, and one for backward's. 0 if the card is not known."""
        if not self.architecture.startswith("sm_"):
            return 0
        is_large = is_deterministic or int(self.architecture.removeprefix("sm_")) >= 90
        return 2 * (_LARGE_CUBLAS_BYTES if is_large else _CUBLAS_BYTES)


def described_gpu(card: str | None, memory_bytes: int | None, architecture: str | None) -> GPU:
    gpu = GPU.named(card, memory_bytes) if card else GPU(memory_bytes or 0)
    if architecture is None:
        return gpu
    written = str(architecture).strip().lower()
    if capability := re.fullmatch(r"(?:sm_?)?([5-9]|1\d)\.?(\d)", written):
        return gpu.with_architecture(f"sm_{capability[1]}{capability[2]}")
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", written):
        return gpu.with_architecture(written)
    raise UserError(
        f"--gpu-arch is {architecture!r}. Write NVIDIA's compute capability, such as 8.6 or sm_86, or AMD's name, "
        "such as gfx1100."
    )


def _advice_on_card(name: str) -> str:
    if sizes := sizes_sold(name):
        listed = " and ".join(f"{card.memory_gb} GB" for card in sizes)
        return f'It is listed with {listed}. For another size, use --gpu "{sizes[0].name}" with --gpu-memory.'
    nearest, names = (card.name for card in near_misses(name)), (card.name for card in CARDS)
    advice = f"Did you mean {meant}?" if (meant := " or ".join(nearest)) else f"Choose from {', '.join(names)}."
    return f"{advice} For any other card, leave out --gpu and give --gpu-memory, --gpu-tflops and --gpu-bandwidth."


def detect_gpus(device: str, used: int | None) -> tuple[int, GPU | None]:
    """How many GPUs are here, and the first of them, with the slowest link of the first `used`."""
    if device == "cpu":
        return 0, None
    refuse_unusable_gpus(device)
    probe = subprocess.run([sys.executable, "-c", _PROBE, device], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2].removeprefix("torchtitan_ext.errors.UserError: ")
        raise UserError(
            f"Cannot detect the GPUs: {cause} To plan for others, describe them with --gpu or --gpu-memory."
        )
    bus_ids, name, memory_bytes, float8, failed_twins, *others = json.loads(probe.stdout.splitlines()[-1])
    if not bus_ids:
        return 0, None
    gpu = GPU(memory_bytes, name, float8, frozenset(failed_twins), *others)
    return len(bus_ids), replace(gpu, link=slowest_link(bus_ids[:used]))
