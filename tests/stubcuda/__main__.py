"""Run a command on the stub driver. It needs a Python whose torch is built for CUDA 13.

python -m tests.stubcuda --card H100 ./run_train.sh --training.enable_cpu_offload
"""

import argparse
import os

from tests.stubcuda import CARDS, environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=CARDS, default="RTX 4090")
    parser.add_argument("--count", type=int, default=1, help="of cards")
    parser.add_argument("command", nargs=argparse.PARSER)
    args = parser.parse_args()
    os.execvpe(args.command[0], args.command, environment(CARDS[args.card], args.count))


if __name__ == "__main__":
    main()
