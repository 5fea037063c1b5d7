# One flow's night. Each flow has a baseline of its own, so that a red one holds back no other.
name: nightly flow

on:
  workflow_call:
    inputs:
      flow: { type: string, required: true }
      python: { type: string, required: true }
      accept: { type: boolean, required: true }

permissions:
  contents: read

env:
  FLOW: ${{ inputs.flow }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ inputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v8
        with:
          name: versions
          path: versions
      - if: startsWith(inputs.flow, 'arm_vgf')
        uses: mamba-org/setup-micromamba@v3
      - if: startsWith(inputs.flow, 'arm_vgf')
        run: tox -e vulkan -- --file versions/vulkan.txt
      - run: .github/night.sh fetch "$FLOW"
      - name: Run the shard
        timeout-minutes: 300 # short of the job's limit, so that what finished is still kept
        run: .github/night.sh shard "$FLOW" ${{ matrix.shard }}/3 --et-tier full -n logical
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: shard-${{ inputs.flow }}-${{ matrix.shard }}
          path: |
            run/run.json
            run/results.jsonl
            run/coverage
          overwrite: true
          retention-days: 7

  compare:
    needs: shard
    if: ${{ !cancelled() }}
    permissions:
      contents: write
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ inputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-${{ inputs.flow }}-*
          path: shards
      - run: .github/night.sh fetch "$FLOW"
      - id: compare
        env:
          ACCEPT: ${{ inputs.accept }}
        run: .github/night.sh compare
      # A night on another branch is judged against the same baseline, and never replaces it.
      - if: steps.compare.outputs.advanced && (github.event_name == 'schedule' || github.ref == format('refs/heads/{0}', github.event.repository.default_branch))
        run: .github/night.sh publish "$FLOW"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: night-${{ inputs.flow }}
          path: |
            night
            !night/shards
          overwrite: true
