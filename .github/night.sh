#!/usr/bin/env bash
# The steps of the nightly workflows. They run anywhere that has tox, and work in the current folder.
# To use an etsuite that is installed already, set ETSUITE=etsuite.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
[ ! -f versions/python.txt ] || export UV_CONSTRAINT=$PWD/versions/python.txt

cli() { if [ -n "${ETSUITE:-}" ]; then "$ETSUITE" "$@"; else tox -q -c "$project" -x "testenv:cli.change_dir=$PWD" -e cli -- "$@"; fi; }

# Writes the versions that an install gets now. Every later step installs those.
versions() {
    unset UV_CONSTRAINT
    mkdir -p versions
    tox -c "$project" -e cli --notest
    uv pip freeze --python "$project/.tox/cli/bin/python" | grep '==' >versions/python.txt
}

vulkan-versions() {
    mkdir -p versions
    tox -c "$project" -e vulkan
    micromamba env export --explicit -p "$project/.tox/lavapipe" >versions/vulkan.txt
}

# shard FLOW I/N [FLAG...] writes run/. Failing cases do not fail it, since `compare` judges them.
shard() {
    local flags=(--flow "$1" --et-shard "$2" --et-report-dir run "${@:3}")
    [ ! -d baseline ] || flags+=(--et-durations baseline --et-baseline baseline)
    cli run "${flags[@]}" || [ $? -eq 1 ]
}

# Joins shards/* into night/, and fails if that is partial or has regressed. A good night replaces baseline/.
compare() {
    local against=() status=0 gaps
    [ ! -d baseline ] || against=(--baseline baseline)
    cli merge shards/* --allow-missing --out night
    cli report night "${against[@]}" --out night/report.html
    cli report night "${against[@]}" --format md --max-bytes 1000000 --out "${GITHUB_STEP_SUMMARY:-night/step.md}"
    [ ! -d baseline ] || cli diff baseline night || status=$?
    if [ $status -eq 0 ] || [ "${ACCEPT:-}" = true ]; then
        # A run regresses against itself only if it is partial, or if etsuite itself failed in it.
        gaps=$(cli diff night night) || { echo "$gaps" && return 1; }
        rm -rf baseline
        cp -r night baseline
        echo "This night is the new baseline."
        echo advanced=true >>"${GITHUB_OUTPUT:-/dev/null}"
        status=0
    fi
    return $status
}

# fuzz FLOW SEED [FLAG...] writes fuzz/, and fails if it finds a cause that the catalogue lacks.
fuzz() {
    local status=0
    cli fuzz --flow "$1" --seed "$2" --out fuzz "${@:3}" || status=$?
    [ ! -f fuzz/summary.md ] || cat fuzz/summary.md >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
    return $status
}

case ${1:-} in
versions | vulkan-versions | shard | compare | fuzz) "$@" ;;
*) echo "usage: $0 versions|vulkan-versions|shard|compare|fuzz [ARG...]" >&2 && exit 4 ;;
esac
