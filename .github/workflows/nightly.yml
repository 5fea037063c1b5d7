name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  # Chosen once: shards that balanced by different nights would not split alike.
  baseline:
    runs-on: ubuntu-latest
    outputs:
      key: ${{ steps.find.outputs.cache-matched-key }}
    steps:
      - name: Find the last good night
        id: find
        uses: actions/cache/restore@v4
        with:
          path: last-good
          key: good-night-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: good-night-
          lookup-only: true

  shard:
    needs: baseline
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        flow:
          - portable
          - xnnpack
          - xnnpack_dynamic_int8_per_channel
          - xnnpack_static_int8_per_channel
          - xnnpack_static_int8_per_tensor
          - xnnpack_static_int8_quantized_io
          - xnnpack_dynamic_int8_int4_weights
          - arm_tosa_fp
          - arm_tosa_int
          - arm_ethos_u55
          - arm_ethos_u85
          - arm_vgf_fp
          - arm_vgf_int
          - cortex_m
          - openvino
          - openvino_int8
          - decompose_batch_norm
          # These only lower on Linux. webgpu makes vulkan's programs, and coreml_static_int8 is too slow to quantize.
          - vulkan
          - vulkan_static_int8_per_channel
          - coreml
        shard: [1/3, 2/3, 3/3]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox tox-uv
      - if: startsWith(matrix.flow, 'arm_vgf')
        uses: mamba-org/setup-micromamba@v2
      - name: Install software Vulkan
        if: startsWith(matrix.flow, 'arm_vgf')
        run: tox -e vulkan
      - if: needs.baseline.outputs.key
        uses: actions/cache/restore@v4
        with:
          path: last-good
          key: ${{ needs.baseline.outputs.key }}
          fail-on-cache-miss: true
      - name: Run the shard
        timeout-minutes: 300 # short of the job's limit, so that what finished is still kept
        env:
          FLOW: ${{ matrix.flow }}
          SHARD: ${{ matrix.shard }}
          DURATIONS: ${{ needs.baseline.outputs.key && 'last-good' || '' }}
        run: >-
          tox -e flow -- --flow "$FLOW" --et-tier full --et-shard "$SHARD" -n auto --et-report-dir run
          ${DURATIONS:+--et-durations "$DURATIONS"}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.flow }}-${{ strategy.job-index }}
          path: |
            run/run.json
            run/results.jsonl
          overwrite: true
          retention-days: 7

  report:
    needs: [baseline, shard]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    env:
      BASELINE: ${{ needs.baseline.outputs.key && 'last-good' || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - if: env.BASELINE
        uses: actions/cache/restore@v4
        with:
          path: last-good
          key: ${{ needs.baseline.outputs.key }}
          fail-on-cache-miss: true
      - name: Merge
        run: tox -e cli -- merge shards/* --allow-missing --out night
      - name: Write the HTML report
        run: tox -e cli -- report night ${BASELINE:+--baseline "$BASELINE"} --out night/report.html
      - name: Write the step summary, within GitHub's 1 MiB
        run: >-
          tox -e cli -- report night ${BASELINE:+--baseline "$BASELINE"}
          --format md --max-bytes 1000000 --out "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: night
          path: night
          overwrite: true
      - name: Compare with the last good night
        if: env.BASELINE
        run: tox -e cli -- diff "$BASELINE" night
      # A night whose changes were all accepted into the expectations is the next baseline, even if the diff is red.
      - name: Check that the night is complete and holds nothing unexpected
        id: good
        if: ${{ !cancelled() && needs.shard.result == 'success' }}
        run: |
          tox -e cli -- report night --check
          rm -rf last-good
          mv night last-good
      - if: ${{ !cancelled() && steps.good.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: last-good
          key: good-night-${{ github.run_id }}-${{ github.run_attempt }}
