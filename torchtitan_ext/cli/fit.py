"""`torchtitan-ext fit`: write the fastest config that fits a machine. If none does, it fails and writes nothing."""

import argparse
import json
import sys
from pathlib import Path

from torchtitan_ext.cli.arguments import config_from_arguments
from torchtitan_ext.cli.plan import add_machine_arguments, job_and_machine
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.display import print_plan
from torchtitan_ext.planner.fitting.changes import changes_between, learning_rate_notice, rewritten_toml
from torchtitan_ext.planner.fitting.search import CONCESSIONS, fit
from torchtitan_ext.planner.memory.tracer import Tracer

_CAN_BE_ALLOWED = sorted({word for concession in CONCESSIONS for word in concession.needs})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_arguments(parser)
    parser.add_argument(
        "--output", metavar="FILE", type=Path, help="where to write; without it, changes are only shown"
    )
    parser.add_argument(
        "--allow",
        metavar="WORDS",
        default="",
        help=f"options that change the maths, for use if nothing else fits: some of {','.join(_CAN_BE_ALLOWED)}",
    )


def run(args: argparse.Namespace) -> None:
    config, output = config_from_arguments(args), args.output and args.output.expanduser()
    allowed = set(args.allow.replace(",", " ").lower().split())
    if unknown := allowed.difference(_CAN_BE_ALLOWED):
        raise UserError(f"--allow does not know {', '.join(sorted(unknown))}. Use some of {','.join(_CAN_BE_ALLOWED)}.")
    with Tracer() as tracer:
        plan = fit(tracer, *job_and_machine(config, args), allowed)
    changes = changes_between(config, plan.work.config)
    if notice := learning_rate_notice(config, plan.work.config):
        print(f"Notice: {notice}", file=sys.stderr)
    if output:
        _write(output, rewritten_toml(plan.work.config))
    if args.json:
        listed = [{**vars(change), "reason": change.reason} for change in changes]
        print(json.dumps(plan.as_json() | {"changes": listed}, indent=2))
        return
    print_plan(plan)
    print(
        "\nChanges:" if changes else "\nNo setting needs to change.", *(f"  {change}" for change in changes), sep="\n"
    )
    print(f"Wrote {output}" if output else "Nothing was written; --output FILE does that.")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
