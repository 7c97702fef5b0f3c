name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the CUDA packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: .ci/run --all
        shell: bash -el {0}

  gate:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Fetch the last release's verdict
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if [ -n "$(gh release list --limit 1)" ]; then
            gh release download --pattern verdict.json --dir build-baseline
          fi
      - name: Gate
        shell: bash -el {0}
        run: |
          baseline=()
          if [ -f build-baseline/verdict.json ]; then baseline=(--baseline build-baseline/verdict.json); fi
          tools/gate --require cpu,emulated,simulated,cuda --repeat 3 --out build-gate "${baseline[@]}"
      - name: Kernel and library tests on the GPU
        shell: bash -el {0}
        run: tools/bazel test --config=gpu //kernels/... //lib/...
      - name: Show the verdict
        if: always()
        run: if [ -f build-gate/summary.md ]; then cat build-gate/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verdict
          path: build-gate

  publish:
    needs: [ci, gate]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: verdict
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          TAG: ${{ github.ref_name }}
        run: gh release create "$TAG" --verify-tag --notes-file summary.md verdict.json report.html
