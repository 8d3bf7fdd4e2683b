# Functions for the scripts in this folder, which run under `set -e` and have a folder named $scratch.
# A stage that fails does not stop the later ones, so one run shows every failure. End with `conclude`.

declare -A started
failed=()

_timed() {
    name=$1 start=$SECONDS # not local: the trap runs after the function has ended
    trap - INT QUIT # some versions of bash make a background job ignore these
    trap 'echo "== $name: $((SECONDS - start)) s"' EXIT
    echo "== $name"
    "${@:2}"
}

# stage NAME COMMAND...: runs the command, and prints how long it took.
stage() {
    _timed "$@" & # to the left of `||`, it would lose `set -e`
    wait $! || failed+=("$1")
}

# start NAME COMMAND...: runs a stage in the background.
start() {
    _timed "$@" >"$scratch/$1.log" 2>&1 &
    started[$1]=$!
}

# finish NAME...: waits for stages that were started, and prints their output.
finish() {
    local name
    for name; do
        wait "${started[$name]}" || failed+=("$name")
        cat "$scratch/$name.log"
    done
}

# conclude: exits, with 1 if a stage has failed.
conclude() {
    echo "== all: $SECONDS s"
    if ((${#failed[@]})); then
        printf '== FAILED: %s\n' "${failed[@]}"
        exit 1
    fi
    exit 0
}
