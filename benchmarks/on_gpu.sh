#!/usr/bin/env bash
# The GPU tests and benchmark, without `make install`, on a machine that has torch, timm and the usual scientific packages.
#
#   benchmarks/on_gpu.sh --wheels [PYTHON_VERSION]   where there is a network: fetches the few other packages into .wheels
#   benchmarks/on_gpu.sh [FOLDER_OF_PHOTOS]          on the GPU's machine, which needs no network
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

if [[ ${1:-} == --wheels ]]; then
    rm -rf "$root/.wheels"
    # shellcheck disable=SC2046
    exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "${2:-3.12}" -d "$root/.wheels" \
        --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
        $(grep -oE '^(annotated-types|av|pydantic|pydantic-core|shapely|simplejpeg|typing-inspection)==[^ ]+' "$root/requirements.lock" |
            sort -u -t= -k1,1)
fi

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
if [[ -d $root/.wheels ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" "$root"/.wheels/*.whl
fi
export PYTHONPATH="$root/components:$root/pipelines:$packages${PYTHONPATH:+:$PYTHONPATH}"

status=0
"$python" -m pytest -m gpu "$root"/tests/test_{gpu,loaders,conformance}.py || status=$?
"$python" "$root/benchmarks/gpu_loop.py" "$@"
exit $status
