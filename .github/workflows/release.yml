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
      # The report lists the commits since the last release.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - name: Fetch the earlier verdicts
        env:
          GH_TOKEN: ${{ github.token }}
        shell: bash -el {0}
        run: tools/env/python -m ampguard_tools.gate.fetch_verdicts build-earlier > build-earlier.txt
      - name: Gate
        shell: bash -el {0}
        run: |
          mapfile -t earlier < build-earlier.txt
          # actions/checkout drops a tag's message, whose lines "Accept: NAME" are for the gate.
          git fetch --force origin "$GITHUB_REF:$GITHUB_REF"
          mapfile -t accepted < <(git for-each-ref --format='%(contents)' "$GITHUB_REF" | sed -n 's/^Accept: */--accept=/p')
          tools/gate --fleet fleet.toml --repeat 3 --out build-gate "${earlier[@]}" "${accepted[@]}"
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
