"""`torchtitan-ext config`: check a config and print the effective settings."""

import argparse
import json

from torchtitan_ext.cli.arguments import add_config_arguments, config_from_arguments, print_notices
from torchtitan_ext.config.reference import options_markdown
from torchtitan_ext.config.values import show
from torchtitan_ext.extension import check_dataset_names
from torchtitan_ext.extensions import BUILT_IN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one flat JSON object")
    form.add_argument("--reference", action="store_true", help="print the reference of all options as Markdown")


def run(args: argparse.Namespace) -> None:
    if args.reference:
        print(options_markdown(BUILT_IN), end="")
        return
    config = config_from_arguments(args)
    check_dataset_names(config)
    settings = dict(sorted(config.flat().items()))
    if args.json:
        print(json.dumps(settings, indent=2))
    else:
        for key, value in settings.items():  # valid TOML, which has no way to write an unset value
            print(f"# {key} is unset" if value is None else f"{key} = {show(value)}")
    print_notices(config)
