# expose.sh CHECKOUT UID PROGRAMS OUTBOX COMMAND...
# Runs as the real root in a private mount namespace, and lays out the files that the node's user will see.
set -euo pipefail
shopt -s dotglob nullglob
umask 022
checkout=$1 uid=$2 programs=$3 outbox=$4
shift 4

if [[ /proc/self/ns/mnt -ef /proc/$PPID/ns/mnt ]]; then
    echo "expose.sh needs a mount namespace of its own. Use on_node.sh." >&2
    exit 1
fi

cover() { mount --no-mtab -t tmpfs -o "uid=$uid,gid=$uid,mode=${2:-755}" tmpfs "$1"; }
bind() { mount --no-mtab --no-canonicalize --bind -o ro "$1" "$2"; }
closed() { [[ $(stat -L -c %A "$1") != *[xt] ]]; }

# Shows the folder held open as $1 at the path $2, even where that or a folder above it is closed to other users.
show() {
    local source=$1 target=$2 above='' name names entry
    IFS=/ read -ra names <<<"${target#/}"
    for name in "${names[@]}"; do
        above+=/$name
        [[ -d $above ]] || mkdir "$above"
        if closed "$above"; then cover "$above"; fi
    done
    if ! closed "$source"; then
        bind "$source" "$target"
        return
    fi
    for entry in "$source"/*; do
        name=$target/${entry##*/}
        if [[ -L $entry ]]; then
            cp -P "$entry" "$name"
        else
            if [[ -d $entry ]]; then mkdir "$name"; else touch "$name"; fi
            bind "$entry" "$name"
        fi
    done
}

python=$("$checkout/.venv/bin/python" -c 'import sys; print(sys.base_prefix)')
sources=() targets=()
for folder in "$checkout" "$checkout/.venv" "$checkout/.tools" "$(dirname "$checkout")/shared" "$python"; do
    exec {held}<"$folder"
    # A link needs both its ends.
    sources+=("/proc/self/fd/$held" "/proc/self/fd/$held")
    targets+=("$(realpath "$folder")" "$folder")
done
if [[ $programs ]]; then
    exec {held}<"$programs"
    sources+=("/proc/self/fd/$held") targets+=(/var/lib/programs)
fi
if [[ $outbox ]]; then exec {writable}<"$outbox"; fi

for folder in /run /var/lib /var/log /root; do cover "$folder"; done
for folder in /tmp /var/tmp /dev/shm; do cover "$folder" 1777; done

declare -A shown
for i in "${!targets[@]}"; do
    [[ ${shown[$(realpath -m "${targets[i]}")]-} ]] || show "${sources[i]}" "${targets[i]}"
    shown[${targets[i]}]=yes
done
for source in "${sources[@]}"; do
    held=${source##*/}
    exec {held}<&-
done
if [[ $outbox ]]; then
    mkdir /run/outbox
    mount --no-mtab --no-canonicalize --bind "/proc/self/fd/$writable" /run/outbox
    chown "$uid:$uid" /run/outbox
    exec {writable}<&-
fi
cd /
exec "$@"
