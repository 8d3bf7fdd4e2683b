# Functions for the scripts in this folder, which run under `set -e` and have a folder named $scratch.

# stage NAME COMMAND...: runs the command, and prints how long it took.
stage() {
    local start=$SECONDS
    echo "== $1"
    "${@:2}"
    echo "== $1: $((SECONDS - start)) s"
}

declare -A started

# start NAME COMMAND...: runs a stage in the background, on whatever processor time is left over.
start() {
    (
        renice -n 10 -p $BASHPID >/dev/null
        stage "$@"
    ) >"$scratch/$1.log" 2>&1 &
    started[$1]=$!
}

# finish NAME: waits for a stage that was started, prints its output, and fails if it did.
finish() {
    local status=0
    wait "${started[$1]}" || status=$?
    cat "$scratch/$1.log"
    return $status
}
