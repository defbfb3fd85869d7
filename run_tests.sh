#!/usr/bin/env bash
# Run the tests, installing first if need be. Arguments go to pytest.
#
#   ./run_tests.sh          everything that needs no GPU, on all cores
#   ./run_tests.sh --quick  the unit tests, and the integration tests that are marked `quick`
#   ./run_tests.sh --gpu    the integration tests, on this machine's GPUs
set -euo pipefail

repository=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
source "$repository/scripts/environment.sh"
prepare_environment test pytest xdist hypothesis transformers peft datasets matplotlib triton

cd "$repository"
for argument in "$@"; do
    if [[ $argument == --gpu ]]; then
        exec "$python" -m pytest -m gpu "$@"  # one at a time: each test takes all the GPUs
    fi
done
exec "$python" -m pytest -n auto --dist worksteal "$@"
