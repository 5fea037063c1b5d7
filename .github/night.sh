#!/usr/bin/env bash
# The steps of the nightly workflows. They run anywhere that has tox, and work in the current folder.
# To use an etsuite that is installed already, set ETSUITE=etsuite. STORE names the git remote of the baselines.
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

# Each flow's baseline is one commit in the project's own repository, under a ref that a clone does not fetch.
# Unlike a cache or an artifact it never expires, and every branch can read it.
baselines=refs/etsuite/baselines
repository() { git -C "$project" "$@"; }

# fetch FLOW writes baseline/, if the flow has one. A repository that cannot be reached is an error.
fetch() {
    local listed
    listed=$(repository ls-remote "${STORE:-origin}" "$baselines/$1")
    if [ -z "$listed" ]; then
        echo "$1 has no stored baseline."
        return
    fi
    repository fetch --quiet --no-tags "${STORE:-origin}" "+$baselines/$1:$baselines/$1"
    rm -rf baseline
    mkdir baseline
    repository archive "$baselines/$1" | tar -x -C baseline
}

# Stores the files that exist, and prints each as a line of a git tree.
entries() {
    local file blob
    for file in "$@"; do
        [ -f "$file" ] || continue
        blob=$(repository hash-object -w --stdin <"$file")
        printf '100644 blob %s\t%s\n' "$blob" "${file##*/}"
    done
}

# publish FLOW stores baseline/, unless another night has stored one since `fetch`.
publish() {
    local lines tree commit fetched
    lines=$(entries baseline/coverage/* | repository mktree)
    tree=$({ entries baseline/results.jsonl baseline/run.json && printf '040000 tree %s\tcoverage\n' "$lines"; } | repository mktree)
    commit=$(repository -c user.name=nightly -c user.email=nightly@localhost commit-tree -m "The baseline of $1" "$tree")
    fetched=$(repository for-each-ref --format='%(objectname)' "$baselines/$1")
    repository push --quiet --force-with-lease="$baselines/$1:$fetched" "${STORE:-origin}" "$commit:$baselines/$1"
    repository update-ref "$baselines/$1" "$commit"
}

# shard FLOW I/N [FLAG...] writes run/. Failing cases do not fail it, since `compare` judges them.
# It records the lines that each case reaches, so that the baseline can be the base of a pull request.
shard() {
    local flags=(--flow "$1" --et-shard "$2" --et-coverage --et-report-dir run "${@:3}") status=0
    [ ! -d baseline ] || flags+=(--et-durations baseline --et-baseline baseline)
    cli run "${flags[@]}" || status=$?
    # 1 is also how tox says that it could not install.
    [ $status -eq 0 ] || { [ $status -eq 1 ] && [ -f run/run.json ]; }
}

# Joins the runs under shards/ into night/, and moves them there, so that no later night can meet them.
join() {
    local runs taken status=0
    rm -rf night
    if [ ! -d shards ]; then
        echo "There is no shards/ here, so there is nothing to judge." >&2
        return 1
    fi
    taken=$(mktemp -d shards.XXXXXX)
    mv shards "$taken"
    # download-artifact gives each artifact a folder of its own only if there are several.
    mapfile -t runs < <(find "$taken" -name run.json -exec dirname {} \; | sort)
    cli merge "${runs[@]}" --allow-missing --out night || status=$?
    mkdir -p night
    mv "$taken/shards" night
    rmdir "$taken"
    return $status
}

# compare [--flow NAME] judges the shards against baseline/, or without one against the flows' own expectations.
# It fails if the night is partial or has regressed. A good night updates baseline/, as any whole one does with ACCEPT=true.
compare() {
    local against=() force=()
    [ ! -d baseline ] || against=(--baseline baseline)
    [ "${ACCEPT:-}" != true ] || force=(--force)
    join
    cli report night "${against[@]}" --out night/report.html
    cli report night "${against[@]}" --format md --max-bytes 1000000 --out "${GITHUB_STEP_SUMMARY:-night/step.md}"
    cli accept night "${against[@]}" "${force[@]}" --out night/accepted "$@"
    rm -rf baseline
    mv night/accepted baseline
    echo advanced=true >>"${GITHUB_OUTPUT:-/dev/null}"
}

# fuzz FLOW SEED [FLAG...] writes fuzz/, and fails if it finds a cause that the catalogue lacks.
fuzz() {
    local status=0
    cli fuzz --flow "$1" --seed "$2" --out fuzz "${@:3}" || status=$?
    [ ! -f fuzz/summary.md ] || cat fuzz/summary.md >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
    return $status
}

case ${1:-} in
versions | vulkan-versions | fetch | shard | join | compare | publish | fuzz) "$@" ;;
*) echo "usage: $0 versions|vulkan-versions|fetch|shard|join|compare|publish|fuzz [ARG...]" >&2 && exit 4 ;;
esac
