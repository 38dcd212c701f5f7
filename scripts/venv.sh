#!/usr/bin/env bash
# Make a virtual environment that holds the right build of torch for this machine.
#
#   venv.sh VENV
#
# Optional:
#   PYTHON           the interpreter (default: the first Python 3.11 or 3.12 found)
#   TORCH_BUILD      cpu or cuda (default: cuda where nvidia-smi lists a GPU)
#   TORCH_INDEX_URL  the package index to take torch from
set -euo pipefail

torch_version=2.13.0 # the one that our version of vLLM is built for
venv=${1:?usage: venv.sh VENV}
py=$venv/bin/python

fail() {
    echo "$0: $1" >&2
    exit 2
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "found no Python 3.11 or 3.12. Install one, or name it: PYTHON=/path/to/python3.12 make ..."
}

pip_install() { "$py" -m pip install --quiet "$@"; }

# PyPI's Linux torch brings gigabytes of CUDA; the CPU build is on PyTorch's own index.
install_cpu_torch() {
    local settings
    settings=$("$py" -m pip config list)
    if ! grep -qE '(index-url|find-links|no-index)=' <<<"$settings"; then
        pip_install "torch==$torch_version" --index-url https://download.pytorch.org/whl/cpu
    elif ! pip_install "torch==$torch_version+cpu" 2>/dev/null; then
        # Whoever pointed pip at sources of their own may not want, or be able, to reach any other.
        echo "pip's configured sources have no CPU build of torch, so taking their stock one (several GB)."
        echo "For the CPU build, set TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu"
        pip_install "torch==$torch_version"
    fi
}

build=${TORCH_BUILD:-$(nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)}
[[ $build == cpu || $build == cuda ]] || fail "TORCH_BUILD is '$build'. Use cpu or cuda."

if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
fi
if "$py" -c 'from importlib.metadata import version; version("torch")' 2>/dev/null; then
    exit 0
fi

echo "Installing torch $torch_version ($build) into $venv"
if [ -n "${TORCH_INDEX_URL:-}" ]; then
    pip_install "torch==$torch_version" --index-url "$TORCH_INDEX_URL"
elif [[ $build == cpu && $(uname -s) == Linux ]]; then
    install_cpu_torch
else
    pip_install "torch==$torch_version"
fi
