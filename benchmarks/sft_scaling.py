"""Time and memory of opening 50,000 and 500,000 instruction rows: python benchmarks/sft_scaling.py [--json]"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.feed import open_feed
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer

MIB = 1 << 20


def write_rows(path: Path, count: int) -> None:
    words, generator = " ".join(topics.values()).split(), random.Random(0)

    def passage(most_words: int) -> str:
        start = generator.randrange(len(words) - most_words)
        return " ".join(words[start : start + generator.randint(3, most_words)])

    with path.open("w") as file:
        for _ in range(count):
            print(json.dumps({"instruction": passage(15), "input": "", "output": passage(40)}), file=file)


def measure(path: Path, tokenizer_path: Path | None) -> dict[str, float]:
    """From nothing to the first batch, with the length of an epoch worked out."""
    tokenizer = load_tokenizer(tokenizer_path)
    options = DataOptions(dataset="sft", dataset_path=str(path))
    bytes_before, started, cpu_started = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    feed = open_feed(options, tokenizer, seq_len=2048, global_batch_size=8, rank=0, ranks=1, seed=0)
    feed.steps_for_epochs(1)
    feed.identity()
    feed.next_batch()
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "added_peak_mib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - bytes_before) / MIB,
        "file_mib": path.stat().st_size / MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="the smaller size; the larger is ten times it")
    parser.add_argument("--tokenizer", type=Path, help="file or folder (default: bytes)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (args.rows, 10 * args.rows):
            path = Path(folder) / "rows.jsonl"
            write_rows(path, rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # so that the peak is its own
                results[f"{rows} rows"] = fresh.submit(measure, path, args.tokenizer).result()
    small, large = results.values()
    results["ratio"] = {key: large[key] / small[key] for key in small}
    if args.json:
        print(json.dumps(results))
        return
    print(f"{'':12}" + "".join(f"{key:>16}" for key in small))
    for name, figures in results.items():
        print(f"{name:12}" + "".join(f"{value:16.1f}" for value in figures.values()))


if __name__ == "__main__":
    main()
