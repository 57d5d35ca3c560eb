#!/usr/bin/env bash
# Builds the CPU image with buildah, on a base made here, and trains in it as a locked-down pod would. Needs root.
#   IMAGE_CACHE     keeps the base, the wheels and the layers (default: .image-cache)
#   DEBIAN_MIRROR   where the base comes from (default: debootstrap's)
#   PYTHON          a Python 3.11, whose pip downloads the wheels with its own settings (default: python3)
set -euo pipefail
umask 022
here=$(cd "$(dirname "$0")" && pwd -P)
repository=${here%/tests/image}
cache=$(realpath -m "${IMAGE_CACHE:-$repository/.image-cache}")
python=${PYTHON:-python3}
base=localhost/kfvision-base:bookworm
image=localhost/kfvision:test-cpu
buildah=(buildah --root "$cache/store" --runroot "$cache/run" --storage-driver overlay)

fail() {
    echo "$1" >&2
    exit 1
}

step() {
    local start=$SECONDS
    "$1"
    echo "== $1: $((SECONDS - start)) s"
}

install_tools() {
    local missing=() tool
    for tool in buildah debootstrap; do
        command -v "$tool" >/dev/null || missing+=("$tool")
    done
    command -v ip >/dev/null || missing+=(iproute2)
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || fail "The image test needs these programs: ${missing[*]}."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

make_base() {
    [[ -z $("${buildah[@]}" images --quiet "$base" 2>/dev/null) ]] || return 0
    local container
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
        bookworm "$cache/run/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$cache/debootstrap.log" ||
        fail "debootstrap failed: see $cache/debootstrap.log."
    rm -rf "$cache"/run/base/var/{cache/apt/archives/*.deb,lib/apt/lists/*}
    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$container" "$cache/run/base" /
    "${buildah[@]}" config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    "${buildah[@]}" commit --quiet --rm "$container" "$base"
    rm -rf "$cache/run/base"
}

# Downloading outside the build leaves mirrors, proxies and certificates to this machine's pip.
download_wheels() {
    ! cmp --silent "$repository/requirements.lock" "$cache/downloaded.lock" || return 0
    "$python" -m pip download --quiet --no-deps --dest "$cache/wheels" \
        --requirement <(grep -v '^nvidia-dali' "$repository/requirements.lock")
    cp "$repository/requirements.lock" "$cache/downloaded.lock"
}

build_image() {
    printf '[global]\nno-index = true\nfind-links = /mnt\n' >"$cache/run/pip.conf"
    unshare --net "${buildah[@]}" build --isolation chroot --pull-never --layers --force-rm \
        --build-arg BASE="$base" --build-arg TORCH_INDEX_URL= \
        --secret id=pip,src="$cache/run/pip.conf" --volume "$cache/wheels:/mnt:ro" \
        --file "$repository/images/cpu.Dockerfile" --tag "$image" "$repository"
    "${buildah[@]}" rmi --prune >/dev/null
    "${buildah[@]}" images "$image"
}

run_image() {
    local container
    "${buildah[@]}" rm --all >/dev/null # of a run that was killed
    container=$("${buildah[@]}" from --pull-never "$image")
    "${buildah[@]}" inspect --type image "$image" >"$cache/run/image.json"
    unshare --mount --net --pid --ipc --uts --fork --kill-child \
        "$python" "$here/check.py" "$("${buildah[@]}" mount "$container")" "$cache/run/image.json"
    "${buildah[@]}" rm "$container" >/dev/null
}

((EUID == 0)) || fail "The image test needs root, for debootstrap and for mounts."
"$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' ||
    fail "The image has Python 3.11, and $python would download wheels for another. Set PYTHON."
if [[ ${1:-} != --unshared ]]; then
    install_tools
    mkdir -p "$cache/run"
    # No mount outlives the script.
    exec flock "$cache" unshare --mount "$0" --unshared
fi

mount -t tmpfs tmpfs "$cache/run"
step make_base
step download_wheels
step build_image
step run_image
