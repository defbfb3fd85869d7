"""`train`: starts the ranks, each of which runs this same command. Under torchrun it is one of the ranks."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from functools import partial

from torchtitan_ext.cli.arguments import DEFAULT_CONFIG, add_config_arguments, config_from_arguments, print_notices
from torchtitan_ext.config.config import Config
from torchtitan_ext.config.files import find_config
from torchtitan_ext.config.limits import MAX_LOCAL_RANKS
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import check_dataset_names
from torchtitan_ext.launch.environment import is_rank, is_under_torchrun
from torchtitan_ext.launch.launcher import launch
from torchtitan_ext.launch.logs import start_logging
from torchtitan_ext.launch.worker import run_rank
from torchtitan_ext.machine.collector import lasting_imports
from torchtitan_ext.machine.gpus import choose_local_ranks
from torchtitan_ext.machine.host import rank_counts

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--nproc", metavar="N", help="the number of ranks (default: one for each visible GPU, or one on the CPU)"
    )


def run(args: argparse.Namespace) -> None:
    if is_rank():
        run_rank(partial(_train, args))
        return
    from torchtitan_ext.planner.checks import preflight

    start_logging()
    config = config_from_arguments(args)
    ranks = choose_local_ranks(_requested_ranks(args), config.job.device)
    check_dataset_names(config)
    print_notices(config)
    if config.planning.auto:
        args.overrides += preflight.fitting_overrides(config, ranks)
    else:
        args.overrides += preflight.recomputing_overrides(config, ranks)
        preflight.check(config_from_arguments(args), ranks, ranks)
    _announce(config)
    launch([sys.executable, "-m", "torchtitan_ext", "train", args.config, *args.overrides], ranks)


def _train(args: argparse.Namespace, stop_requested: Callable[[], bool]) -> None:
    from torchtitan_ext.planner.checks import preflight

    config = config_from_arguments(args)
    if is_under_torchrun():  # so nobody has yet done what `run` does before it launches
        ranks, local_ranks = rank_counts()
        if _requested_ranks(args) not in (None, local_ranks):
            raise UserError(f"torchrun started {local_ranks} rank(s) here, not {args.nproc}. Leave out --nproc.")
        choose_local_ranks(local_ranks, config.job.device)
        if config.planning.auto:
            raise UserError(
                "offload.auto needs this package's own launcher, since under torchrun each rank would choose for "
                "itself. Run `torchtitan-ext fit` once, and train on its output with --offload.auto false."
            )
        if os.environ["RANK"] == "0":
            check_dataset_names(config)
            print_notices(config)
            _announce(config)
        if os.environ["LOCAL_RANK"] == "0":
            preflight.check(config, ranks, local_ranks)

    with lasting_imports():
        import torch._dynamo  # noqa: F401 - FSDP2 would import it at its first call

        from torchtitan_ext.launch.training import train

    train(config, stop_requested)


def _announce(config: Config) -> None:
    is_default = config.source == find_config(DEFAULT_CONFIG)
    logger.info(f"Config: {config.source}{', the default' if is_default else ''}")
    checkpoint = config.checkpoint
    if not (location := config.model.weights_location(checkpoint) or checkpoint.initial_load_path):
        return
    if is_default:
        logger.warning(
            f"{location} is tuned with the debug model's settings, but for those that you gave: "
            f"{config.training.seq_len} tokens to a sequence, at a rate of {config.optimizer.lr:g}. For a real "
            "fine-tune, start from smollm2_lora.toml or one of the other shipped configs."
        )
    if not checkpoint.enable:
        logger.warning(f"{location} is tuned, but the result will not be saved. Add --checkpoint.enable.")


def _requested_ranks(args: argparse.Namespace) -> int | None:
    if args.nproc is None:
        return None
    if not args.nproc.isdecimal() or not 1 <= int(args.nproc[:9]) <= MAX_LOCAL_RANKS:
        raise UserError(f"NGPU (--nproc) is {args.nproc!r}. It must be a number of ranks, 1 to {MAX_LOCAL_RANKS}.")
    return int(args.nproc)
