#!/usr/bin/env bash
# Runs a command on the test node, with the real Kubeflow started on it from a folder of ready-made programs.
set -euo pipefail
on_node=$(dirname "$0")/../cluster/on_node.sh

usage="usage: on_stack.sh FOLDER [OPTION...] COMMAND...        start a stack, run the command on it, remove the stack
       on_stack.sh FOLDER [OPTION...] --keep STATE_DIR  start a stack and keep it until a signal comes
       on_stack.sh --enter STATE_DIR COMMAND...         run the command on a kept stack

options, with their defaults:
       --kfp 2.17.0
       --trainer 2.3.0             or none
       --training-operator 1.9.4   or none
       --kserve 0.20.0             or none
       --multi-user                the command is the owner of a Profile, and no cluster admin

stack/programs.py says what FOLDER holds, and stack/start.py which variables the command gets."

fail() {
    echo "$*" >&2
    exit 1
}

# In the background, so that a signal to this script is handled at once.
await() {
    "$@" <&0 &
    wait $!
}

start() {
    mkdir -p "$state/screenshots"
    trap stop EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    NODE_PROGRAMS=$folder NODE_OUTBOX=$state/screenshots "$on_node" --keep "$state" 2> >(grep -v '^The node is ready' >&2) &
    node=$!
    until [[ -f $state/node ]]; do
        kill -0 "$node" 2>/dev/null || exit 1
        sleep 0.1
    done
    await "$on_node" --enter "$state" env PYTHONPATH=tests:tests/support python tests/kubeflow/stack/start.py "${options[@]}"
}

stop() {
    trap '' HUP INT TERM
    kill "$node" 2>/dev/null || true
    wait
    rmdir "$state/screenshots" "$state" 2>/dev/null || echo "Screenshots are in $state/screenshots." >&2
}

with_variables=(bash -c 'set -a && source /run/stack/variables && set +a && exec "$@"' on_stack.sh)

if [[ ${1-} == --enter ]]; then
    (($# >= 3)) || fail "$usage"
    exec "$on_node" --enter "$2" "${with_variables[@]}" "${@:3}"
fi

(($# >= 2)) && [[ $1 != -* ]] || fail "$usage"
[[ -d $1/src ]] || fail "$1 is no folder of Kubeflow's programs: it has no src. See tests/kubeflow/stack/programs.py."
folder=$1 options=() state=''
shift
while [[ ${1-} == -* ]]; do
    case $1 in
    --kfp | --trainer | --training-operator | --kserve) options+=("$1=${2-}") && shift ;;
    --multi-user) options+=("$1") ;;
    --keep) state=${2-} && shift ;;
    *) fail "$usage" ;;
    esac
    shift || fail "$usage"
done

if [[ $state ]]; then
    (($# == 0)) || fail "$usage"
    "$on_node" --enter "$state" true 2>/dev/null && fail "A stack is already running in $state."
    rm -f "$state/node"
    start
    echo "The stack is ready after $SECONDS s. Use it with: $0 --enter $state COMMAND..." >&2
    wait "$node"
else
    (($# > 0)) || fail "$usage"
    state=$(mktemp -d -t kfvision-stack-XXXXXX)
    start
    await "$on_node" --enter "$state" "${with_variables[@]}" "$@"
fi
