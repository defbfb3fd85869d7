"""`torchtitan-ext generate`: try a model on a prompt."""

import argparse
import json
import math
from pathlib import Path

from torchtitan_ext.cli.export import add_run_arguments, chosen_step
from torchtitan_ext.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser, "the run's job.dump_folder, one step-N folder, or a Hugging Face or PEFT folder")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", metavar="TEXT", help="what to answer or continue")
    asked.add_argument(
        "--prompts-file",
        type=Path,
        metavar="FILE",
        help="a prompt on each line, or rows as in training; the answers are printed as JSON Lines",
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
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

    from torchtitan_ext.inference.prompting import Prompt, complete_each, read_prompts, saved_column_map
    from torchtitan_ext.models.transformers.family import trust_remote_code

    trust_remote_code(getattr(args, "trust_remote_code", False))
    file, system = getattr(args, "prompts_file", None), getattr(args, "system", None)
    step = chosen_step(args)
    if file:
        prompts = read_prompts(file.expanduser(), system, saved_column_map(args.dump_folder, step))
    else:
        prompts = [Prompt(args.prompt, system)]
    sampling = args.max_new_tokens, args.temperature, args.seed
    answers = complete_each(args.dump_folder, prompts, step, args.base_path, args.chat, *sampling)
    for prompt, pieces in zip(prompts, answers, strict=True):
        for piece in [json.dumps({"prompt": prompt.text, "completion": "".join(pieces)})] if file else pieces:
            print(piece, end="", flush=True)
        print()
