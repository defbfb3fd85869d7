"""Time the host's work in one offloaded step, beside torch's and DeepSpeed's, and beside memory bandwidth.

    python benchmarks/host_step.py [--json] [--parameters 67108864] [--repeats 9]

The peers clip on the host, as they must under offload. Ours gets the norm from the device, so it only updates.
Each side allocates as it does in training: ours on huge pages, the peers through torch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from rich.console import Console
from rich.table import Table

from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.engine.fast.state_store import InMemory
from torchtitan_ext.engine.fast.unit_state import chunks
from torchtitan_ext.machine.device import host_zeros
from torchtitan_ext.machine.host import usable_cores
from torchtitan_ext.optim.adam import AdamStep, EarlyPass
from torchtitan_ext.optim.formats import Compact, Format, Split

TENSORS = 8
OPTIONS = OptimizerOptions()
MOVED_BYTES = {"add": 8, "exact": 26, "compact": 14, "exact, early": 28, "compact, early": 16}  # read plus written
Work = Callable[[], object]


def ours(format: Format, parameters: int, pool: ThreadPoolExecutor) -> Work:
    weights, gradient = (host_zeros(parameters, torch.bfloat16).normal_() for _ in range(2))
    store, step = InMemory(format.state_dtypes, parameters, torch.device("cpu")), AdamStep(OPTIONS, 10, 1e-4, 0.5)

    def update(chunk: slice) -> None:
        with store.window(chunk) as state:
            format.update(weights[chunk], gradient[chunk], state, step, chunk.start)

    return lambda: list(pool.map(update, chunks(parameters)))


def ours_early(format: Split | Compact, parameters: int, pool: ThreadPoolExecutor) -> Work:
    """The pass of `offload.update = "during_backward"`: it corrects one step, and guesses the next."""
    weights, *gradients = (host_zeros(parameters, torch.bfloat16).normal_() for _ in range(3))
    store = InMemory(format.state_dtypes, parameters, torch.device("cpu"))
    early = EarlyPass(*(AdamStep(OPTIONS, number, 1e-4, scale) for number, scale in ((10, 0.5), (10, 0.6), (11, 0.6))))

    def update(chunk: slice) -> None:
        with store.window(chunk) as state:
            format.update_early(weights[chunk], [each[chunk] for each in gradients], state, early, chunk.start)

    return lambda: list(pool.map(update, chunks(parameters)))


def peers(parameters: int) -> dict[str, Work]:
    weights = [torch.nn.Parameter(torch.randn(parameters // TENSORS)) for _ in range(TENSORS)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    settings = {"lr": 1e-4, "betas": (OPTIONS.beta1, OPTIONS.beta2), "weight_decay": OPTIONS.weight_decay}
    work = {
        "clip": lambda: torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True),
        "fused": torch.optim.AdamW(weights, fused=True, **settings).step,
        "foreach": torch.optim.AdamW(weights, foreach=True, **settings).step,
        "add": lambda: [weight.data.add_(1e-3) for weight in weights],
    }
    try:
        from deepspeed.ops.adam import DeepSpeedCPUAdam
    except ImportError:
        return work
    return work | {"deepspeed": DeepSpeedCPUAdam(weights, **settings).step}


def measure(parameters: int, threads: int, repeats: int) -> dict:
    torch.set_num_threads(threads)
    with ThreadPoolExecutor(threads) as pool:
        formats = {"exact": Split(), "compact": Compact(OPTIONS)}
        work = {name: ours(format, parameters, pool) for name, format in formats.items()}
        work |= {f"{name}, early": ours_early(format, parameters, pool) for name, format in formats.items()}
        work |= peers(parameters)
        seconds = {name: [] for name in work}
        for _ in range(repeats + 1):  # in turn, so that a change in the machine's load falls on all alike
            for name, run in work.items():
                time.sleep(0.05)  # OpenMP's threads spin for a while after their work
                started = time.perf_counter()
                run()
                seconds[name].append(time.perf_counter() - started)
    ns = {name: statistics.median(times[1:]) * 1e9 / parameters for name, times in seconds.items()}
    bare = {name: ns[name] for name in ("fused", "foreach", "deepspeed") if name in ns}
    rivals = {f"clip + {name}": ns["clip"] + value for name, value in bare.items()} | bare
    return {
        "threads": threads,
        "ns_per_parameter": ns | rivals,
        "speedups": {own: {name: value / ns[own] for name, value in rivals.items()} for own in ("exact", "compact")},
        "early_over_serial": {own: ns[f"{own}, early"] / ns[own] for own in formats},
        "gigabytes_per_second": {name: size_bytes / ns[name] for name, size_bytes in MOVED_BYTES.items()},
    }


def show(result: dict) -> None:
    ns, speedups, bandwidth = result["ns_per_parameter"], result["speedups"], result["gigabytes_per_second"]
    table = Table("", "ns / parameter", "exact is", "compact is", "GB/s", title=f"{result['threads']} thread(s), CPU")
    for name in ("exact", "compact", "exact, early", "compact, early", *speedups["exact"], "add"):
        ratios = [f"{ratio[name]:.2f}x" if name in ratio else "" for ratio in speedups.values()]
        label = {"add": "in-place fp32 add", "exact": "ours, exact", "compact": "ours, compact"}.get(name, name)
        table.add_row(label, f"{ns[name]:.3f}", *ratios, f"{bandwidth[name]:.1f}" if name in bandwidth else "")
    early = ", ".join(f"{ratio:.2f}x with {own} state" for own, ratio in result["early_over_serial"].items())
    Console().print(table, f"The early pass takes {early} (target: 1.5x on one thread).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--parameters", type=int, default=1 << 26)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    results = [measure(args.parameters, threads, args.repeats) for threads in sorted({1, usable_cores()})]
    state_bytes = {
        name: 2 * torch.bfloat16.itemsize + sum(dtype.itemsize for dtype in format.state_dtypes)
        for name, format in {"exact": Split, "compact": Compact}.items()
    }
    if args.json:
        speedups = results[0]["speedups"]
        headline = {"speedup_vs_fused": speedups["exact"]["clip + fused"]}
        headline["compact_speedup_vs_fused"] = speedups["compact"]["clip + fused"]
        print(
            json.dumps(headline | {"parameters": args.parameters, "bytes_per_parameter": state_bytes, "runs": results})
        )
        return
    for result in results:
        show(result)
    print(f"Host bytes per parameter, with weight and gradient: {state_bytes}")


if __name__ == "__main__":
    main()
