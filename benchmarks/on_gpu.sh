#!/usr/bin/env bash
# Runs on_gpu.py without `make install`, on a machine that has torch, timm and the usual scientific packages.
#
#   benchmarks/on_gpu.sh --wheels [PYTHON_VERSION]   where there is a network: fetches the few other packages into .wheels
#   benchmarks/on_gpu.sh [OPTIONS] [FOLDER_OF_PHOTOS]   on the GPU's machine, which needs no network. See --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
wanted='annotated-types|av|obstore|pydantic|pydantic-core|shapely|simplejpeg|tenacity|typing-inspection|webencodings'

if [[ ${1:-} == --wheels ]]; then
    rm -rf "$root/.wheels"
    # shellcheck disable=SC2046
    exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version "${2:-3.12}" -d "$root/.wheels" \
        --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
        $(grep -oE "^($wanted)==[^ ]+" "$root/requirements.lock" | sort -u -t= -k1,1)
fi

packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
if [[ -d $root/.wheels ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" "$root"/.wheels/*.whl
fi
mkdir -p "$packages/bin"
printf '#!/usr/bin/env bash\nexec %q -c "from kfvision_pipelines.cli.main import main; main()" "$@"\n' \
    "$(command -v "$python")" > "$packages/bin/kfvision"
chmod +x "$packages/bin/kfvision"
export PATH="$PATH:$packages/bin" PYTHONPATH="$root/components:$root/pipelines:$packages${PYTHONPATH:+:$PYTHONPATH}"

"$python" "$root/benchmarks/on_gpu.py" "$@"
