#!/usr/bin/env bash
# The scripts round the gate fail closed too.
set -euxo pipefail
tree=$TEST_TMPDIR/tree
mkdir -p "$tree"/{tools/env,out,bin}
cp tools/gate tools/release/fetch_verdicts "$tree/tools"
cp tools/env/common.sh "$tree/tools/env"
cd "$tree"

# There is no tools/bazel here, so the gate cannot be built.
for out in "--out out" --out=out; do
  echo pass | tee out/{verdict.json,report.html,junit.xml,summary.md}
  read -ra arguments <<<"$out"
  if AMPGUARD_CACHE=$tree tools/gate "${arguments[@]}"; then exit 1; fi
  [[ $(ls out) == verdict.previous ]]
done

ln -s "$(command -v bash)" "$(command -v mkdir)" bin
fetch() { PATH=$tree/bin tools/fetch_verdicts "earlier ones"; }
gh_does() { printf '#!/bin/sh\n%s\n' "$1" >bin/gh && chmod +x bin/gh; }
if fetch; then exit 1; fi
gh_does 'exit 4'
if fetch; then exit 1; fi
gh_does "[ \$2 = list ] && echo v2"
if fetch; then exit 1; fi
gh_does 'exit 0'
arguments_of_first_release=$(fetch)
[[ -z $arguments_of_first_release ]]
gh_does "[ \$2 != list ] || printf 'v2\\nv1\\n'"
[[ $(fetch) == $'--baseline\nearlier ones/1.json\n--history\nearlier ones/1.json\n--history\nearlier ones/2.json' ]]
