#!/bin/sh
# The build steps that all images share. They run as root, in the folder that holds requirements.lock.
#   install.sh package cpu|cuda    writes kfvision's wheel to dist/, and what that image needs to dependencies.txt
#   install.sh environment         adds the user, and /opt/venv with those dependencies
set -eu
umask 022
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

add_user() {
    # Any uid can run the image. ModelArts uses this one, and expects the name, the group and the home.
    getent passwd 1000 >/dev/null || useradd --uid 1000 --gid 100 --create-home ma-user
}

make_environment() {
    # The official Python images come without the standard library's bytecode, and a read-only root can't keep any.
    python3 -m compileall -q -x '/(site-packages|tests?)/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
    python3 -m venv /opt/venv
}

list_dependencies() {
    python3 - "$1" <<'EOF'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
wanted = project["dependencies"] + project["optional-dependencies"]["hub"]
if sys.argv[1] == "cuda":
    wanted += project["optional-dependencies"]["fp8"]
else:
    wanted = [line for line in wanted if not line.startswith("nvidia-dali")]
print(*wanted, sep="\n")
EOF
}

# As constraints, the lock pins what is needed and adds nothing, which leaves out the development tools.
install_dependencies() {
    pins=requirements.lock
    if [ -n "${TORCH_INDEX_URL:-}" ]; then
        /opt/venv/bin/pip install --no-deps --index-url "$TORCH_INDEX_URL" --constraint "$pins" torch torchvision
        # These two follow torch's CUDA version, and the lock has those for PyPI's build.
        pins=$scratch/pins
        grep -Ev '^cuda-(bindings|toolkit)==' requirements.lock >"$pins"
    fi
    /opt/venv/bin/pip install --constraint "$pins" --requirement dependencies.txt
}

build_wheel() {
    # A build environment of pip's own would not be pinned by the lock.
    python3 -m venv "$scratch/build"
    "$scratch/build/bin/pip" install --quiet --constraint requirements.lock hatchling
    "$scratch/build/bin/hatchling" build --target wheel
}

case $* in
"package cpu" | "package cuda")
    list_dependencies "$2" >dependencies.txt
    build_wheel
    ;;
environment)
    add_user
    make_environment
    install_dependencies
    ;;
*)
    echo "usage: install.sh package cpu|cuda, or install.sh environment" >&2
    exit 2
    ;;
esac
