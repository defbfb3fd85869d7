"""`torchtitan-ext plan`: predict a run's memory and step time. It succeeds whether or not the run fits."""

import argparse
import json
import re
from dataclasses import replace
from pathlib import Path

from torchtitan_ext.cli.arguments import add_config_arguments, config_from_arguments, print_notices
from torchtitan_ext.config.config import Config
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.sizes import parse_size
from torchtitan_ext.planner.checks.commands import fit_command
from torchtitan_ext.planner.display import new_figure, plot_plan, print_plan
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.machine import Machine, describe_machine
from torchtitan_ext.planner.memory.tracer import Tracer
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.planner.workload import Workload

_MACHINE_FLAGS = {
    "--gpus": ("N", "GPUs in one machine; without any, ranks on the CPU (default: those here, or 1 if described)"),
    "--gpu": ("NAME", 'a common card, such as "RTX 4090" or H100, for its memory and speed'),
    "--gpu-memory": ("SIZE", "the memory of each GPU, such as 24GiB"),
    "--host-memory": ("SIZE", "the memory of one machine (default: what this one allows)"),
    "--cores": ("N", "the CPU cores of one machine (default: those here, or 16 if a GPU is described)"),
    "--headroom": ("SIZE", "memory to leave free on each GPU beyond the allowance, such as 2GiB or 10%%"),
    "--nodes": ("N", "the number of such machines (default: 1)"),
}
_SMALLEST_MEMORY_BYTES = 2**16


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    for flag, (metavar, description) in _MACHINE_FLAGS.items():
        parser.add_argument(flag, dest=flag, metavar=metavar, help=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_arguments(parser)
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw the memory over one step, as PNG, SVG or PDF")


def run(args: argparse.Namespace) -> None:
    config, figure = config_from_arguments(args), args.plot and new_figure()
    with Tracer() as tracer:
        plan = make_plan(tracer, *job_and_machine(config, args))
    if args.plot:
        plot_plan(plan, figure, args.plot.expanduser())
    if args.json:
        print(json.dumps(plan.as_json(), indent=2))
        return
    print_plan(plan)
    if not plan.fits:
        given = [word for flag in _MACHINE_FLAGS if vars(args)[flag] for word in (flag, vars(args)[flag])]
        print(f"This finds settings that do, or says what would:\n  {fit_command(config, given)}")


def job_and_machine(config: Config, args: argparse.Namespace) -> tuple[Workload, Machine]:
    print_notices(config)
    given, model = vars(args), model_to_plan(config)
    gpus, nodes, cores = (_count(flag, given[flag]) for flag in ("--gpus", "--nodes", "--cores"))
    gpu_bytes, host_bytes = (_size(flag, given[flag]) for flag in ("--gpu-memory", "--host-memory"))
    machine = describe_machine(config.job.device, gpus, given["--gpu"], gpu_bytes, host_bytes, nodes or 1, cores)
    if headroom := given["--headroom"]:
        capacity_bytes = machine.gpu.memory_bytes if machine.gpu else machine.host_bytes
        machine = replace(machine, headroom_bytes=_headroom_bytes(headroom, capacity_bytes))
    try:
        return Workload(config, model, machine.ranks), machine
    except UserError as error:
        raise UserError(str(error).replace("NGPU=", "--gpus ")) from None


def _count(flag: str, text: str | None) -> int | None:
    if text is not None and not (text.isdecimal() and len(text) < 6 and int(text)):
        raise UserError(f"{flag} is {text!r}. It must be a number from 1 to 99999.")
    return None if text is None else int(text)


def _headroom_bytes(text: str, capacity_bytes: int) -> int:
    share = re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%|0", text)
    return int(float(share[1] or 0) / 100 * capacity_bytes) if share else _size("--headroom", text) or 0


def _size(flag: str, text: str | None) -> int | None:
    try:
        size_bytes = None if text is None else parse_size(text)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    if size_bytes is not None and size_bytes < _SMALLEST_MEMORY_BYTES:
        raise UserError(f"{flag} {text} is only {size_bytes} bytes. Give a size with its unit, such as 24GiB.")
    return size_bytes
