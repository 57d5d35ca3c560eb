#!/usr/bin/env bash
# Runs a command beside a one-node Kubernetes that has its own network, its own /tmp and no rights on this machine.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd -P)
scripts=$checkout/tests/cluster/node
node_path=$checkout/.venv/bin:$checkout/.tools/bin:/usr/sbin:/usr/bin:/sbin:/bin

usage="usage: on_node.sh COMMAND...                    start a node, run the command on it, remove the node
       on_node.sh --keep STATE_DIR              start a node and keep it until a signal comes
       on_node.sh --enter STATE_DIR COMMAND...  run the command on a kept node

A node that starts with NODE_PROGRAMS=FOLDER shows that folder at /var/lib/programs, in pods too, and installs no CRDs.
With NODE_OUTBOX=FOLDER, what it writes to /run/outbox goes to that folder."

fail() {
    echo "$*" >&2
    exit 1
}

# Root inside must be nobody outside, or the kubelet would change this machine's sysctls.
unused_uid() {
    { cat /etc/subuid /etc/subgid 2>/dev/null || true; getent passwd | awk -F: '{ print $1 ":" $3 ":1" }'; } |
        sort -t: -k2n |
        awk -F: -v first=200000 '$2 < first + 65536 && $2 + $3 > first { first = $2 + $3 } END { printf "%d", first }'
}

# Pods cannot write .pyc files. A file that does not compile is for the tests to report.
byte_compile() {
    (umask 022 && "$checkout/.venv/bin/python" -m compileall -qq "$checkout/components" "$checkout/pipelines") || true
}

start() {
    local uid cgroups
    [[ -f $checkout/.tools/.installed ]] || fail "The node's programs are missing. Run tests/cluster/install.sh."
    [[ -d $checkout/../shared/crds ]] || fail "The node needs the CRDs in $(dirname "$checkout")/shared/crds."
    cgroups=$(findmnt --types cgroup2 --first-only --noheadings --output TARGET) || fail "The node needs cgroup v2."
    uid=$(unused_uid)

    trap stop EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    cgroup=$(mktemp -d "$cgroups/kfvision-test-XXXXXX")
    chown -R "$uid:$uid" "$cgroup"

    unshare --user sleep 60 &
    holder=$!
    while [[ /proc/$holder/ns/user -ef /proc/$$/ns/user ]]; do sleep 0.01; done
    echo "0 $uid 65536" >"/proc/$holder/uid_map"
    echo "0 $uid 65536" >"/proc/$holder/gid_map"

    (
        echo "$BASHPID" >"$cgroup/cgroup.procs"
        exec setsid env -i --default-signal PATH="$node_path" \
            unshare --mount --propagation private \
            bash "$scripts/expose.sh" "$checkout" "$uid" "${NODE_PROGRAMS-}" "${NODE_OUTBOX-}" \
            nsenter --target "$holder" --user --setuid 0 --setgid 0 \
            setpriv --pdeathsig KILL \
            unshare --mount --net --pid --cgroup --uts --ipc --fork --kill-child --mount-proc bash "$scripts/boot.sh"
    ) &
    node=$!
    byte_compile
    until init=$(pgrep --parent "$node") && [[ -e /proc/$init/root/run/node/ready ]]; do
        kill -0 "$node" 2>/dev/null || fail "The node did not start."
        sleep 0.1
    done
    kill "$holder"
    holder=
}

stop() {
    local status=$?
    trap '' HUP INT TERM
    set +e
    # Ctrl-C has reached the command too, and pytest has a summary to print.
    if ((status == 130)) && [[ $command ]]; then timeout 5 tail --pid "$command" -s 0.1 -f /dev/null; fi
    [[ $state ]] && rm -f "$state/node"
    # The end of the namespace's first process is the end of all the others.
    { kill -KILL $holder $node && wait; } 2>/dev/null
    for _ in {1..300}; do
        [[ -d $cgroup ]] || exit "$status"
        find "$cgroup" -depth -type d -exec rmdir {} + || sleep 0.1
    done 2>/dev/null
    fail "Could not remove $cgroup."
}

# Replaces this shell. nsenter stays as the command's parent, so it ignores Ctrl-C and passes on its own end.
enter() {
    echo "$BASHPID" >"$cgroup/cgroup.procs"
    trap '' INT
    exec env -i PATH="$node_path" ${TERM:+TERM="$TERM"} HOME=/root USER=root LANG=C.UTF-8 \
        KUBECONFIG=/run/node/kubeconfig NODE_ADDRESS=10.96.0.1 NODE_IMAGE=localhost/kfvision:test \
        NODE_LOGS=/var/log/node NODE_APISERVER_PID_FILE=/run/node/apiserver.pid \
        AWS_EC2_METADATA_DISABLED=true MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=true \
        PYTEST_ADDOPTS="-o cache_dir=/tmp/.pytest_cache" HYPOTHESIS_STORAGE_DIRECTORY=/tmp/.hypothesis \
        nsenter --target "$init" --user --mount --net --pid --cgroup --uts --ipc --setuid 0 --setgid 0 \
        setpriv --pdeathsig TERM env --default-signal --chdir "$checkout" "$@"
}

((EUID == 0)) || fail "The node needs root, to map its users to unused ones."
cgroup='' holder='' node='' init='' command='' state=''
case ${1-} in
--keep)
    (($# == 2)) || fail "$usage"
    if read -r _ other 2>/dev/null <"$2/node" && grep -qs . "$other/cgroup.procs"; then
        fail "A node is already running in $2."
    fi
    mkdir -p "$2"
    state=$2
    start
    echo "$init $cgroup" >"$state/node"
    echo "The node is ready after $SECONDS s. Use it with: $0 --enter $state COMMAND..." >&2
    wait "$node"
    ;;
--enter)
    (($# >= 3)) || fail "$usage"
    if ! read -r init cgroup 2>/dev/null <"$2/node" || ! grep -qsx "$init" "$cgroup/cgroup.procs"; then
        fail "No node is ready in $2."
    fi
    byte_compile
    enter "${@:3}"
    ;;
'' | -*)
    fail "$usage"
    ;;
*)
    start
    enter "$@" <&0 &
    command=$!
    wait "$command"
    ;;
esac
