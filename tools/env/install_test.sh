#!/usr/bin/env bash
# Runs tools/env/install and tools/env/compiler against a stand-in for the package manager.
set -euo pipefail
export AMPGUARD_CACHE="$TEST_TMPDIR/cache" CALLS="$TEST_TMPDIR/calls"
unset CC MAMBA_EXE CONDA_EXE
bin="$TEST_TMPDIR/bin"
mkdir "$bin"
for program in bash cat cut dirname flock grep mkdir rm sed sha256sum sleep touch wc; do
  ln -s "$(command -v "$program")" "$bin"
done
install() { PATH=$bin tools/env/install "$@"; }
set -x

[[ $(install bazel 2>&1) == *"install micromamba, mamba or conda"* ]]
[[ $(PATH=$bin tools/env/compiler 2>&1) == *"install a C++ compiler"* ]]
[[ $(install nonesuch 2>&1) == *"no environment named 'nonesuch'"* ]]
[[ $(AMPGUARD_CACHE="/with space" install bazel 2>&1) == *"holds a space"* ]]

cat >"$bin/conda" <<'SCRIPT'
#!/usr/bin/env bash
echo "$*" >>"$CALLS"
mkdir -p "$4"
if [[ -n ${INTERRUPT:-} ]]; then
  touch "$4/half-written"
  kill -KILL "$PPID"
  exit
fi
sleep 0.5
touch "$4/program"
SCRIPT
chmod +x "$bin/conda"

# An install that was killed counts for nothing, and two at once then make one.
if INTERRUPT=1 install bazel; then exit 1; fi
install bazel >"$TEST_TMPDIR/other" &
prefix=$(install bazel)
wait $!
[[ $(<"$TEST_TMPDIR/other") == "$prefix" && -e $prefix/program && ! -e $prefix/half-written ]]
[[ $(install bazel) == "$prefix" ]]
[[ $(wc -l <"$CALLS") == 2 ]]
grep -q -- '--override-channels --channel conda-forge bazel=' "$CALLS"
