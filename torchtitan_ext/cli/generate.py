"""`torchtitan-ext generate`: try a model on a prompt."""

import argparse
import math

from torchtitan_ext.cli.export import add_run_arguments
from torchtitan_ext.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "the run's job.dump_folder, one step-N folder, or a Hugging Face or PEFT folder")
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="what to answer or continue")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0 (default: %(default)s)")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send the prompt through the chat template (default: for an sft run, or a folder that has a template)",
    )


def run(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1:
        raise UserError("--max-new-tokens must be at least 1.")
    if not 0 <= args.temperature < math.inf:
        raise UserError("--temperature must be 0, or a number above it.")

    from torchtitan_ext.inference.prompting import complete

    pieces = complete(
        args.dump_folder,
        args.prompt,
        step=args.step,
        base_path=args.base_path,
        chat=args.chat,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        seed=args.seed,
    )
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
