"""`doctor`: check this machine, and measure it for the planner."""

import argparse
import json
import os

from torchtitan_ext.launch.environment import is_rank
from torchtitan_ext.launch.worker import run_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="a device type (default: the accelerator, or the CPU)")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks in the collective probe (default: one per GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from torchtitan_ext.cli.doctor import checks

    if is_rank():  # one of those that the collective probe starts
        run_rank(lambda _: checks.probe_as_rank(args.device, int(os.environ["LOCAL_RANK"])))
        return 0
    results = []
    for check in checks.run_checks(args.device, args.nproc):
        results.append(check)
        if not args.json:
            print(f"{'ok' if check.ok else 'FAILED':<7}{check.name:<13}{check.finding}", flush=True)
    all_ok = all(check.ok for check in results)
    if args.json:
        print(json.dumps({"ok": all_ok, "checks": {c.name: {"ok": c.ok, "finding": c.finding} for c in results}}))
    return 0 if all_ok else 1
