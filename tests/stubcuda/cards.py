"""The cards that the stub can pose as, one for each generation that torch or the trainer treats differently."""

from dataclasses import asdict, dataclass

KIB, GIB = 2**10, 2**30


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    multiprocessors: int
    shared_memory_bytes: int  # that one block may ask for
    memory_bytes: int
    has_peer_access: bool = False

    def environment(self) -> dict[str, str]:
        """A process that has not used CUDA yet may still change its card by these."""
        numbers = {field: value if field == "name" else int(value) for field, value in asdict(self).items()}
        return {f"STUB_CUDA_{field.upper()}": str(value) for field, value in numbers.items()}


CARDS = {
    "T4": Card("Tesla T4", 75, 40, 64 * KIB, int(14.6 * GIB)),
    "RTX 3090": Card("NVIDIA GeForce RTX 3090", 86, 82, 99 * KIB, int(23.5 * GIB)),
    "RTX 4090": Card("NVIDIA GeForce RTX 4090", 89, 128, 99 * KIB, int(23.5 * GIB)),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 132, 227 * KIB, 79 * GIB, has_peer_access=True),
    "RTX 5090": Card("NVIDIA GeForce RTX 5090", 120, 170, 99 * KIB, int(31.3 * GIB)),
}
