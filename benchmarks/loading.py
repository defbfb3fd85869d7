"""How fast a run starts, on the CPU: NF4 quantisation beside its specification, and loading beside a plain read.

    python benchmarks/loading.py [MODEL] [--layers N] [--json]

MODEL is a folder of safetensors files. Without one, N blocks of Llama 3 70B's sizes are written to a temporary
folder. The files are read once first, so both sides find them in the page cache if they fit.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from harness import in_new_process, trainer_for
from safetensors.torch import save_file

from torchtitan_ext.data.tokenization.vocabularies import byte_pipeline
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.weights.starting import starting_weights
from torchtitan_ext.nn import nf4

LLAMA_70B_BLOCKS = ModelArgs(8192, 1, 64, 8, 128, 28672, vocab_size=512)
TINY_BLOCKS = ModelArgs(64, 1, 4, 2, 16, 128, vocab_size=512)
LORA = {"lora.enable": True, "training.enable_cpu_offload": True, "training.seq_len": 16, "job.device": "cpu"}


def best_seconds(work: Callable[[], object]) -> float:
    def timed() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(timed() for _ in range(3))


def write_model(folder: Path, args: ModelArgs) -> None:
    tensors = {
        each.hf_name: torch.randn(each.shape, dtype=torch.bfloat16) for each in plain_spec(args).parameters.values()
    }
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "hidden_size": args.dim,
        "intermediate_size": args.ffn_dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "vocab_size": args.vocab_size,
    }
    (folder / "config.json").write_text(json.dumps(config))
    byte_pipeline().save(str(folder / "tokenizer.json"))


def read_plainly(files: list[Path]) -> None:
    buffer = bytearray(1 << 23)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def loading_seconds(values: dict[str, Any]) -> float:
    with trainer_for(values) as trainer:
        config, run = trainer.config, trainer.run
        source = starting_weights(config.model, config.checkpoint, run.args, seed=0)
        return best_seconds(lambda: run.built.load(source))


def quantizing_ns_per_parameter(args: ModelArgs) -> dict[str, float]:
    """The kernel on one thread, and torch's operators on all, in chunks as a run loads them."""
    weight = torch.randn(args.ffn_dim, args.dim, dtype=torch.bfloat16)
    chunks = [weight[chunk.slices] for chunk in Box.whole(weight.shape).row_chunks()]
    sides = {"kernel": nf4.quantize, "torch": nf4.quantize_with_torch}
    return {
        name: best_seconds(lambda quantize=quantize: list(map(quantize, chunks))) * 1e9 / weight.numel()
        for name, quantize in sides.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--tiny", action="store_true", help="only shows that it runs")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    sizes = replace(TINY_BLOCKS if args.tiny else LLAMA_70B_BLOCKS, n_layers=args.layers)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.model or Path(scratch)
        if args.model is None:
            write_model(folder, sizes)
        files = sorted(folder.glob("*.safetensors"))
        values = LORA | {"model.pretrained": str(folder)}
        seconds = {
            "A plain read": best_seconds(lambda: read_plainly(files)),
            "Loading for LoRA": in_new_process(loading_seconds, values),
            "Loading for QLoRA": in_new_process(loading_seconds, values | {"lora.quantize_base": "nf4"}),
        }
        size_bytes = sum(path.stat().st_size for path in files)
    rates, quantizing = {name: size_bytes / time for name, time in seconds.items()}, quantizing_ns_per_parameter(sizes)
    if args.json:
        print(json.dumps({"bytes_per_second": rates, "quantizing_ns_per_parameter": quantizing}))
        return
    print(f"| {size_bytes / 1e9:.2f} GB of files | GB/s | Of a plain read |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate / 1e9:.2f} | {rate / rates['A plain read']:.0%} |")
    print(
        f"\nNF4 quantisation: {quantizing['kernel']:.2f} ns a parameter on one thread, and {quantizing['torch']:.1f} "
        f"with torch's operators on {torch.get_num_threads()}: {quantizing['torch'] / quantizing['kernel']:.0f}x"
    )


if __name__ == "__main__":
    main()
