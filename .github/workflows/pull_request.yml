name: pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the CUDA packages
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ampguard/disk
            ~/.cache/ampguard/tidy
          key: ampguard-${{ hashFiles('tools/env/*.yml') }}-${{ github.sha }}
          restore-keys: ampguard-${{ hashFiles('tools/env/*.yml') }}-
      - run: .ci/run
        shell: bash -el {0}
        env:
          CI_BASE: ${{ github.event.pull_request.base.sha }}
      - name: Show the verdict
        if: always()
        run: if [ -f build-gate/summary.md ]; then cat build-gate/summary.md >> "$GITHUB_STEP_SUMMARY"; fi
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verdict-cpu
          path: build-gate
