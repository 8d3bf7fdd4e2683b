# Functions for the scripts in this folder.

# stage NAME COMMAND...: runs the command, and prints how long it took. With `set -e`, a failure ends the script.
stage() {
    local start=$SECONDS
    echo "== $1"
    "${@:2}"
    echo "== $1: $((SECONDS - start)) s"
}
