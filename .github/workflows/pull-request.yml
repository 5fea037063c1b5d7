# Checks a pull request to the example backend. For your own, copy this file and pull-request.sh, and change the
# paths, the two lines that install, and the flow.
name: pull request

on:
  pull_request:
    paths: ["examples/tinyvm/src/**"]

permissions:
  contents: read

env:
  FLOW: tinyvm
  INSTALL: pip install --quiet --no-deps --force-reinstall ./examples/tinyvm
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the base is checked out too
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install executorch==1.6.0 torch==2.15.0 .
      # With a nightly of the flow in this repository, NIGHTLY saves recording the base.
      - run: .github/pull-request.sh "$FLOW" "$BASE" -n logical
        env:
          NIGHTLY: origin
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: pull-request-${{ env.FLOW }}
          path: etsuite-runs/pull-request/head
          overwrite: true
