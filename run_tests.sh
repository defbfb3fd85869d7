#!/usr/bin/env bash
# Run the tests, installing first if need be. Arguments go to pytest.
#
#   ./run_tests.sh               each feature and each pair that interacts, on the CPU and the simulated device
#   ./run_tests.sh --exhaustive  the same tests, with every case of their tables
#   ./run_tests.sh --quick       the unit tests, and the integration tests that are marked `quick`
#   ./run_tests.sh --cuda-stub   tests/cuda, on torch's CUDA build with a driver that runs no kernels
#   ./run_tests.sh --gpu         the integration tests, on this machine's GPUs; add --exhaustive for every case
set -euo pipefail

repository=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
source "$repository/scripts/environment.sh"
cd "$repository"

if [[ " $* " == *" --cuda-stub "* ]]; then
    prepare_cuda_environment
    exec "$python" -m tests.stubcuda "$python" -m pytest -n auto --maxprocesses 4 --dist worksteal "$@"
fi
prepare_environment test pytest xdist hypothesis transformers peft datasets matplotlib triton
if [[ " $* " == *" --gpu "* ]]; then
    exec "$python" -m pytest -m gpu "$@"  # one at a time: each test takes all the GPUs
fi
exec "$python" -m pytest -n auto --dist worksteal "$@"
