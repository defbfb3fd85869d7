"""The CPU time that it takes to issue a step, beside transformers + PEFT + Liger. No card can finish a step sooner.

    python -m tests.stubcuda python benchmarks/host_time.py [--json] [--tiny] [--rounds 15] [--only JOB] [--profile JOB]

It needs torch's CUDA build and liger-kernel. On the stub driver no kernel runs, so all of the time is the host's. The
model has Llama 3 8B's 32 blocks, all recomputed, and a narrow width, on which the host's work does not depend. A step
is 2 x 2,048 tokens. The sides take turns in one process, and a ratio is the median of the rounds' own ratios.
"""

import argparse
import cProfile
import json
import pstats
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from gpu_offload import OFFLOAD, TINY
from gpu_peers import HAS_LIGER, transformers_step
from harness import in_new_process, trainer_for

from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.machine.collector import paused_gc

MODEL = {"model.n_layers": 32, "model.dim": 256, "model.n_heads": 2, "model.n_kv_heads": 1, "model.ffn_dim": 768}
MODEL |= {"model.vocab_size": 2048, "training.local_batch_size": 2, "training.seq_len": 2048}
MODEL |= {"activation_checkpoint.mode": "full", "training.steps": 1000}
LORA = {"lora.enable": True, "lora.rank": 16}

# What we run, what the peer runs, and the most that our time may be of theirs.
JOBS: dict[str, tuple[dict[str, Any], dict[str, Any], float]] = {
    "LoRA": (LORA, LORA, 0.5),
    "QLoRA with offload": (LORA | OFFLOAD | {"lora.quantize_base": "nf4"}, LORA, 0.7),
    "In full": ({}, {}, 0.8),
    "LoRA on transformers' modules": (LORA | {"model.implementation": "transformers"}, LORA, 0.8),
}
WARM_UP_STEPS = 3
_HF_SIZES = {"n_layers": "num_hidden_layers", "dim": "hidden_size", "n_heads": "num_attention_heads"}
_HF_SIZES |= {"n_kv_heads": "num_key_value_heads", "ffn_dim": "intermediate_size", "vocab_size": "vocab_size"}


def cpu_seconds(step: Callable[[], object]) -> float:
    """Of all threads: autograd has its own, and so has the host's update."""
    started = time.process_time()
    step()
    return time.process_time() - started


@contextmanager
def our_trainer(values: dict[str, Any]) -> Iterator[Any]:
    """transformers' modules need a folder. It is a Mistral with no window, since Liger patches Llama's classes."""
    with tempfile.TemporaryDirectory() as folder:
        if "model.implementation" in values:
            from transformers import AutoModelForCausalLM, MistralConfig

            sizes = {name: values[f"model.{ours}"] for ours, name in _HF_SIZES.items()}
            AutoModelForCausalLM.from_config(MistralConfig(**sizes, sliding_window=None)).save_pretrained(folder)
            load_tokenizer(None).save_pretrained(Path(folder))
            values = {key: value for key, value in values.items() if key.removeprefix("model.") not in _HF_SIZES}
            values["model.pretrained"] = folder
        with trainer_for(values) as trainer:
            yield trainer


def compare(job: str, sizes: dict[str, Any], rounds: int) -> dict[str, Any]:
    own_values, peer_values, target = JOBS[job]
    torch.set_num_threads(1)
    with our_trainer(sizes | own_values) as trainer, paused_gc():
        steps = {
            "ours": trainer.step,
            "peer": transformers_step(sizes | peer_values, liger=True, is_mixed=True),
            "bf16_peer": transformers_step(sizes | peer_values, liger=True),
        }
        times = [{side: cpu_seconds(step) for side, step in steps.items()} for _ in range(WARM_UP_STEPS + rounds)]
    del times[:WARM_UP_STEPS]
    return (
        {"job": job, "target": target}
        | {f"{side}_seconds": statistics.median(each[side] for each in times) for side in steps}
        | {f"over_{peer}": statistics.median(each["ours"] / each[peer] for each in times) for peer in list(steps)[1:]}
    )


def profile(job: str, sizes: dict[str, Any]) -> None:
    with our_trainer(sizes | JOBS[job][0]) as trainer, paused_gc(), torch.autograd.set_multithreading_enabled(False):
        for _ in range(WARM_UP_STEPS):
            trainer.step()
        with cProfile.Profile() as profiler:
            trainer.step()
    pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=JOBS, nargs="+", default=list(JOBS))
    parser.add_argument("--profile", choices=JOBS, help="list where the time of our step goes")
    args = parser.parse_args()
    if not (torch.backends.cuda.is_built() and HAS_LIGER):
        parser.exit(1, "This benchmark needs torch's CUDA build and liger-kernel: see docs/stub-driver.md.\n")
    sizes = MODEL | (TINY if args.tiny else {})
    if args.profile:
        profile(args.profile, sizes)
        return
    rows = [in_new_process(compare, job, sizes, args.rounds) for job in args.only]
    if args.json:
        print(json.dumps({"rows": rows}))
        return
    print("| Job | Ours, ms | The peer, ms | Ours / the peer | Target | Ours / the peer all in bf16 |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        verdict = "met" if row["over_peer"] <= row["target"] else "**missed**"
        cells = [row["job"], *(f"{row[f'{side}_seconds'] * 1e3:.0f}" for side in ("ours", "peer"))]
        cells += [f"{row['over_peer']:.2f}", f"{row['target']:g}, {verdict}", f"{row['over_bf16_peer']:.2f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
