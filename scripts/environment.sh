# Finds or makes the Python environment for the scripts at the top of $repository. They source this file.

# prepare_environment [EXTRA MODULE...]
# Sets $python to an interpreter that has the package. If one of the MODULEs is missing, installs the EXTRA too.
prepare_environment() {
    local extra=${1:-}
    python=$(active_python) || prepare_venv "$repository/.venv" "$extra"
    if [[ -n $extra ]] && ! has_modules "$python" "${@:2}"; then
        install_package "$extra"
    fi
}

# Sets $python to an interpreter for the stub driver's tests, whose torch is built for CUDA 13.
prepare_cuda_environment() {
    local peer=liger-kernel
    for python in python python3 "$repository/.venv/bin/python"; do
        if has_modules "$python" torchtitan_ext torch nvidia.cu13; then
            has_modules "$python" pytest xdist transformers peft liger_kernel || install_package test "$peer"
            return
        fi
    done
    on_cpu=1 prepare_venv "$repository/.venv-cuda" test scripts/constraints-cuda.txt "$peer"
}

active_python() {
    local name
    for name in python python3; do
        has_modules "$name" torchtitan_ext torch && command -v "$name" && return
    done
    return 1
}

# prepare_venv FOLDER EXTRA [CONSTRAINTS PACKAGE...]
prepare_venv() {
    local venv=$1 extra=$2 constraints=${3:-scripts/constraints.txt} stamp=$1/installed.stamp wanted record
    python=$venv/bin/python
    # The tables from [tool.*] on do not bear on the install. An editable install holds its path, so that counts.
    wanted="$(sed '/^\[tool\./,$d' "$repository/pyproject.toml" | cksum) $repository"
    [[ -x $python && -f $stamp && $(<"$stamp") == "$wanted" ]] && return

    make_venv "$venv"
    # pip would take a package whose install it did not finish for installed. It writes INSTALLER at the end.
    for record in "$venv"/lib/python*/site-packages/*.dist-info; do
        [[ -e $record/INSTALLER ]] || rm -rf -- "$record"
    done
    if "$python" -m pip show torch &>/dev/null; then
        install_package "$extra" "${@:4}" # keep that torch: it may have been chosen to suit the driver
    else
        check_gpus
        install_package "$extra" --constraint "$constraints" "${@:4}"
    fi
    echo "$wanted" >"$stamp" # last, so that an interrupted install is taken up again
}

has_modules() {
    # -P: a checkout in the current folder is not an install. Python has had the flag since 3.11, which we need anyway.
    "$1" -P -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' \
        "${@:2}" 2>/dev/null
}

make_venv() {
    local venv=$1 name
    "$venv/bin/python" -m pip --version &>/dev/null && return
    for name in python3 python python3.14 python3.13 python3.12 python3.11; do
        "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' &>/dev/null || continue
        "$name" -m venv "$venv" && return
        fail "$name could not make $venv. On Debian and Ubuntu, install the package python3-venv."
    done
    fail "torchtitan-ext needs Python 3.11 or later, but found $(python3 --version 2>/dev/null || echo none)." \
        "Install a newer one and put it on the PATH."
}

# Before gigabytes are downloaded: whether that torch could use this machine's GPUs.
check_gpus() {
    local problem
    [[ -z ${on_cpu:-} ]] || return 0
    problem=$(cd "$repository" && "$python" -m torchtitan_ext.machine.gpus "$(sed -n 's/^torch==//p' scripts/constraints.txt)" 2>&1) ||
        fail "$problem"$'\n'"Then run the same command again. To use the CPU, put CUDA_VISIBLE_DEVICES= before it."
}

# install_package EXTRA [PIP_ARGUMENT...]
install_package() {
    echo "Installing torchtitan-ext for $python. This happens once, and takes a few minutes." >&2
    (cd "$repository" && "$python" -m pip install --disable-pip-version-check "${@:2}" --editable ".${1:+[$1]}") >&2 ||
        fail "the install failed: see pip's message above. Run the same command again to take it up."
}

fail() {
    echo "Error: $*" >&2
    exit 1
}
