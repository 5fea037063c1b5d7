#!/usr/bin/env bash
# pull-request.sh FLOW BASE [FLAG...] checks the commit that is checked out against the commit BASE.
# Run it in the backend's repository, with etsuite installed. The flags go to `etsuite run`. It writes into $OUT.
#
#   INSTALL   a command that installs what is checked out. Leave it out if the backend is installed editable.
#   NIGHTLY   a git remote whose nightly baseline is to be the base, if it has one for the flow.
#   MINUTES   how long the check may start cases. Default: 5
#   OUT       default: etsuite-runs/pull-request
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 FLOW BASE [FLAG...]" >&2 && exit 4; }
flow=$1 flags=("${@:3}") out=${OUT:-etsuite-runs/pull-request}
base=$(git merge-base HEAD "$2")
record=$out/base-$base

install() { [ -z "${INSTALL:-}" ] || bash -c "$INSTALL"; }

fetch_base() {
    local ref=refs/etsuite/baselines/$flow
    [ -n "${NIGHTLY:-}" ] && [ -n "$(git ls-remote "$NIGHTLY" "$ref")" ] || return 1
    git fetch --quiet --no-tags "$NIGHTLY" "+$ref:$ref" && [ -n "$(git ls-tree "$ref" coverage/)" ] || return 1
    record=$out/nightly
    rm -rf "$record"
    mkdir -p "$record"
    git archive "$ref" | tar -x -C "$record"
}

# Runs the smoke tier on the base. A failure there is the base's own, and the check expects it.
record_base() {
    local status=0
    if [ -n "$(git status --porcelain --untracked-files=no)" ]; then
        echo "Commit your changes first, since the base has to be checked out." >&2
        exit 4
    fi
    head=$(git symbolic-ref --quiet --short HEAD || git rev-parse HEAD)
    trap 'git checkout --quiet "$head"' EXIT
    git checkout --quiet --detach "$base"
    install
    rm -rf "$record.new"
    etsuite run --flow "$flow" --et-coverage --et-no-rerun --et-report-dir "$record.new" -q --tb=no "${flags[@]}" || status=$?
    [ $status -le 1 ] || exit $status
    git checkout --quiet "$head"
    trap - EXIT
    mv "$record.new" "$record"
}

# The whole script is read before any of it runs, since checking out the base may change this file.
main() {
    local status=0
    mkdir -p "$out"
    [ -d "$record" ] || fetch_base || record_base
    install
    rm -rf "$out/head"
    etsuite run --flow "$flow" --et-changed "$record" --et-minutes "${MINUTES:-5}" --et-report-dir "$out/head" \
        -q --tb=line "${flags[@]}" || status=$?
    if [ -f "$out/head/changes.md" ]; then
        cp "$out/head/changes.md" "$out/summary.md"
    else
        echo "The check on $flow ran no case, and ended with status $status. Its log says why." >"$out/summary.md"
    fi
    tee -a "${GITHUB_STEP_SUMMARY:-/dev/null}" <"$out/summary.md"
    exit $status
}
main
