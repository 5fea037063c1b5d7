name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Take this night as each flow's baseline, even where it regressed
        type: boolean

permissions:
  contents: read

concurrency: nightly # so that no baseline changes while a night's shards read it

jobs:
  # Chosen once, so that a release during the night cannot make the shards differ.
  versions:
    runs-on: ubuntu-latest
    outputs:
      python: ${{ steps.python.outputs.python-version }}
    steps:
      - uses: actions/checkout@v7
      - id: python
        uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - run: pip install tox tox-uv
      - run: .github/night.sh versions
      - run: .github/night.sh vulkan-versions
      - uses: actions/upload-artifact@v7
        with:
          name: versions
          path: versions
          overwrite: true

  flow:
    needs: versions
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
          - xnnpack_external_weights
          - arm_tosa_fp
          - arm_tosa_int
          - arm_ethos_u55
          - arm_ethos_u85
          - arm_ethos_u65
          - arm_tosa_int_a16w8
          - arm_ethos_u55_a16w8
          - arm_ethos_u85_a16w8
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
    permissions:
      contents: write # for the job that stores the baseline
    uses: ./.github/workflows/nightly-flow.yml
    with:
      flow: ${{ matrix.flow }}
      python: ${{ needs.versions.outputs.python }}
      accept: ${{ inputs.accept == true }}

  fuzz:
    needs: versions
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        flow: [xnnpack, xnnpack_static_int8_per_channel, arm_tosa_fp, arm_ethos_u55]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ needs.versions.outputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v8
        with:
          name: versions
          path: versions
      - name: Fuzz, with a seed that no other night has
        env:
          FLOW: ${{ matrix.flow }}
        run: .github/night.sh fuzz "$FLOW" "$GITHUB_RUN_ID" --minutes 60 -n 4
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: fuzz-${{ matrix.flow }}
          path: fuzz
          overwrite: true

  # The other jobs use the oldest Python that etsuite supports.
  later-python:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox tox-uv
      - run: tox -e quick
      - run: tox -e flow -- --flow xnnpack,arm_ethos_u55 -n logical -q

  # One page for all flows. Each flow's own has the diff against its baseline.
  report:
    needs: [versions, flow]
    if: ${{ !cancelled() && needs.versions.result == 'success' }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ needs.versions.outputs.python }}
      - run: pip install tox tox-uv
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards
      - run: .github/night.sh join
      - uses: actions/upload-artifact@v7
        with:
          name: night
          path: |
            night
            !night/shards
          overwrite: true
