"""`torchtitan-ext data`: preview what will be trained on."""

import argparse
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torchtitan_ext.cli.arguments import add_config_arguments, config_from_arguments, print_notices
from torchtitan_ext.config.config import Config
from torchtitan_ext.errors import UserError, printable
from torchtitan_ext.extension import outside_datasets

if TYPE_CHECKING:
    from rich.console import Console

_BAR_CHARS = 40
_SEGMENT_CHARS = 600
_MAX_EXAMPLES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--check", action="store_true", help="read every row of a text, as is always done for `sft`")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config = config_from_arguments(args)
    print_notices(config)
    if args.examples > _MAX_EXAMPLES:
        raise UserError(f"--examples can be {_MAX_EXAMPLES:,} at most. To read all the data, use --check.")
    report = _report(config, max(args.examples, 0), args.check)
    if args.json:
        print(json.dumps(report))
    else:
        _print(report)


def _report(config: Config, shown: int, checks_all: bool) -> dict[str, Any]:
    from torchtitan_ext.data.mix import Mix
    from torchtitan_ext.data.opening import open_held_out, open_training
    from torchtitan_ext.data.preview import preview, preview_mix
    from torchtitan_ext.training.inheritance import open_tokenizer

    data, validation, seq_len, seed = config.data, config.validation, config.training.seq_len, config.job.seed
    tokenizer, datasets = open_tokenizer(config)[0], outside_datasets(config)
    order = open_training(data, validation, tokenizer, seq_len, seed, datasets, checks_all)
    if isinstance(order, Mix):
        training = config.training
        per_step = max(
            training.global_batch_size, training.local_batch_size * (training.gradient_accumulation_steps or 1)
        )
        sequences = training.steps * per_step if training.epochs is None else order.steps_for_epochs(training.epochs, 1)
        report = preview_mix(order, tokenizer, shown, sequences)
    else:
        report = preview(order, tokenizer, shown)
    if validation.enable:
        held_out = open_held_out(data, validation, tokenizer, validation.seq_len or seq_len, seed, datasets, checks_all)
        report["validation"] = preview(held_out, tokenizer, 0)
    return report


def _print(report: dict[str, Any]) -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for part in report.get("mix", ()):
        console.rule(printable(part["name"]))
        _print_dataset(part, console)
    if "mix" in report:
        console.print(
            f"\nOver {report['trained_sequences']:,} sequences (the run, if it is on one rank):", style="bold"
        )
        for part in report["mix"]:
            passes = "a stream of unknown length" if part["passes"] is None else f"{part['passes']:,.2f} passes over it"
            console.print(printable(f"  {part['share']:6.1%}  {part['name']}: {passes}"))
    else:
        _print_dataset(report, console)
    console.print(printable(f"Training: {report['description']}"))
    if "validation" in report:
        console.print(printable(f"Validation: {report['validation']['description']}"))


def _print_dataset(report: dict[str, Any], console: "Console") -> None:
    from rich.text import Text

    for number, sample in enumerate(report["samples"], start=1):
        counts = f"{len(sample['token_ids']):,} tokens, {sum(sample['trained']):,} trained [[in double brackets]]"
        title = f"Pair {(number + 1) // 2}, {'chosen' if number % 2 else 'rejected'}"
        console.print(f"{title if report.get('are_pairs') else f'Example {number}'}: {counts}", style="bold")
        segments = _marked_segments(sample)
        console.print(Text.assemble(*((f"[[{text}]]", "green") if trained else text for text, trained in segments)))
        if sample["spelled_out"]:
            console.print("A backslash in a special token shows that it is spelled out in letters, and is no token.")
        console.print()
    if histogram := report.get("length_histogram"):
        console.print("Rows by their length in tokens, before cutting", style="bold")
        most = max(bucket["rows"] for bucket in histogram)
        for bucket in histogram:
            bar = "#" * -(-bucket["rows"] * _BAR_CHARS // most)
            console.print(f"{bucket['min_tokens']:>7,} to {bucket['max_tokens']:<7,} {bucket['rows']:>9,}  {bar}")
        console.print(f"\nRows: {report['rows']:,} read, {report['cut']:,} cut, {report['dropped']:,} dropped")
        for entry in report["dropped_by_reason"]:
            console.print(printable(f"  {entry['rows']:,} dropped: {entry['reason']} (first at {entry['first']})"))
        console.print(f"Packing efficiency: {report['packing_efficiency']:.1%}")


def _marked_segments(sample: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    start = 0
    for segment in sample["segments"]:
        text = segment["text"]
        cuts = [at + 1 - start for at in sample["spelled_out"] if start <= at < start + len(text)]
        yield _shortened("\\".join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))), segment["trained"]
        start += len(text)


def _shortened(text: str) -> str:
    if len(text) > _SEGMENT_CHARS:
        text = f"{text[: _SEGMENT_CHARS // 2]} (...) {text[-_SEGMENT_CHARS // 2 :]}"
    return printable(text)
