"""A CUDA driver whose kernels do nothing, on which torch's CUDA build runs with no GPU: see docs/stub-driver.md.

Importing this package imports no torch and loads nothing.
"""

from tests.stubcuda.cards import CARDS, Card
from tests.stubcuda.counters import Counters, counters, reset_counters
from tests.stubcuda.installation import environment, is_loaded

__all__ = ["CARDS", "Card", "Counters", "counters", "environment", "is_loaded", "reset_counters"]
