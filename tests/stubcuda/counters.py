"""What this process has asked of the stub."""

import ctypes
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Counters:
    launches: int  # kernels, matmuls and collectives, but no copies over the bus
    matmuls: int
    unaligned_matmuls: int  # large ones, with rows that do not begin and end at multiples of 16 bytes
    float8_matmuls: int
    collectives: int
    waits: int  # of the host, for a stream or the device
    bytes_to_device: int
    bytes_to_host: int
    largest_upload_bytes: int
    pageable_copies: int
    pinned_bytes: int  # now; it is never reset


def _live_values() -> ctypes.Array:
    address = ctypes.CDLL(None).stub_cuda_counters
    address.restype = ctypes.POINTER(ctypes.c_int64 * len(fields(Counters)))
    return address().contents


def counters() -> Counters:
    return Counters(*_live_values())


def reset_counters() -> None:
    values = _live_values()
    values[:-1] = [0] * (len(values) - 1)
