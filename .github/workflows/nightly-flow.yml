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
  # Chosen once: shards that balanced by different nights would not split alike.
  baseline:
    runs-on: ubuntu-latest
    outputs:
      key: ${{ steps.find.outputs.cache-matched-key }}
    steps:
      - id: find
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: baseline-${{ inputs.flow }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baseline-${{ inputs.flow }}-
          lookup-only: true

  shard:
    needs: baseline
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ inputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v4
        with:
          name: versions
          path: versions
      - if: startsWith(inputs.flow, 'arm_vgf')
        uses: mamba-org/setup-micromamba@v2
      - if: startsWith(inputs.flow, 'arm_vgf')
        run: tox -e vulkan -- --file versions/vulkan.txt
      - if: needs.baseline.outputs.key
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: ${{ needs.baseline.outputs.key }}
          fail-on-cache-miss: true
      - name: Run the shard
        timeout-minutes: 300 # short of the job's limit, so that what finished is still kept
        run: .github/night.sh shard "$FLOW" ${{ matrix.shard }}/3 --et-tier full -n auto
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ inputs.flow }}-${{ matrix.shard }}
          path: |
            run/run.json
            run/results.jsonl
          overwrite: true
          retention-days: 7

  compare:
    needs: [baseline, shard]
    if: ${{ !cancelled() && needs.baseline.result == 'success' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ inputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-${{ inputs.flow }}-*
          path: shards
      - if: needs.baseline.outputs.key
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: ${{ needs.baseline.outputs.key }}
          fail-on-cache-miss: true
      - id: compare
        env:
          ACCEPT: ${{ inputs.accept }}
        run: .github/night.sh compare
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: night-${{ inputs.flow }}
          path: night
          overwrite: true
      - if: ${{ !cancelled() && steps.compare.outputs.advanced }}
        uses: actions/cache/save@v4
        with:
          path: baseline
          key: baseline-${{ inputs.flow }}-${{ github.run_id }}-${{ github.run_attempt }}
