#!/usr/bin/env bash
# Train, installing first if need be:
#
#   CONFIG_FILE=llama3_8b.toml NGPU=2 LOG_RANK=0 ./run_train.sh [--section.key value ...]
#
# CONFIG_FILE  a path, or the name of a file in train_configs/ (default: debug_model.toml)
# NGPU         the number of ranks (default: one for each visible GPU, or one on the CPU)
# LOG_RANK     the ranks whose log is shown, separated by commas (default: 0)
set -euo pipefail

repository=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
source "$repository/scripts/environment.sh"
[[ ! " $* " =~ \ --job\.device[=\ ]cpu\  ]] || on_cpu=1
prepare_environment

exec "$python" -m torchtitan_ext train "${CONFIG_FILE:-debug_model.toml}" ${NGPU:+--nproc "$NGPU"} "$@"
