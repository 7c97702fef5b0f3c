#!/usr/bin/env bash
# Usage: tools/offline/run_test.sh PATH/TO/run
# Tests run in scratch bundles whose project compiles nothing. Needs CMake and Ninja on PATH.
set -euo pipefail

[[ $# -eq 1 && -f $1 ]] || { echo "usage: tools/offline/run_test.sh PATH/TO/run" >&2 && exit 2; }
for program in cmake ctest ninja; do
  command -v "$program" >/dev/null || { echo "run_test: $program is not on PATH" >&2 && exit 2; }
done
script=$(realpath -- "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$scratch/bin/$1" && chmod +x "$scratch/bin/$1"; }
mkdir "$scratch/bin"
stand_in g++ true
stand_in nvcc true
stand_in compute-sanitizer true
stand_in nproc 'if [ -e serial ]; then echo 1; else echo 8; fi'
# These two let cut_in bring the deadline forward, so that no outcome depends on the machine's speed.
stand_in date "if [ -e late ]; then echo 9999999999999; else exec '$(command -v date)' \"\$@\"; fi"
stand_in timeout "echo \$\$ >timer; exec '$(command -v timeout)' \"\$@\""
stand_in nvidia-smi 'if [ -e no-gpu ]; then echo "No devices were found"; exit 6; fi; echo "GPU 0: Stand-in"'
export PATH="$scratch/bin:$PATH" LIBTORCH_ROOT=/none
unset AMPGUARD_REQUIRE_CUDA

# Usage: bundle [LABEL:NAME:ACTION]...   Makes a bundle with these tests in the current folder.
bundle() {
  mkdir source
  cp "$script" run
  echo one >source/input
  (IFS=';' && echo "set(specs \"$*\")") >source/specs.cmake
  cat >source/CMakeLists.txt <<'END'
cmake_minimum_required(VERSION 3.24)
project(tiny LANGUAGES NONE)
enable_testing()
include(specs.cmake)
set(act sh "${PROJECT_SOURCE_DIR}/act" "${PROJECT_SOURCE_DIR}/..")
add_custom_target(always ALL COMMAND true)
add_custom_command(OUTPUT early COMMAND ${act} early pass COMMAND cp "${PROJECT_SOURCE_DIR}/input" early DEPENDS input)
add_custom_command(OUTPUT late COMMAND ${act} late pass COMMAND touch late DEPENDS early)
add_custom_target(both ALL DEPENDS late)
add_custom_target(ampguard_bench COMMAND cp "${PROJECT_SOURCE_DIR}/bench" ampguard_bench)
foreach(spec IN LISTS specs)
  string(REPLACE ":" ";" spec "${spec}")
  list(POP_FRONT spec label name action)
  if(label STREQUAL "sanitizer")
    add_test(NAME ${name} CONFIGURATIONS Sanitize COMMAND ${act} ${name} ${action})
  elseif(action STREQUAL "missing")
    add_test(NAME ${name} COMMAND ./missing)
  else()
    add_test(NAME ${name} COMMAND ${act} ${name} ${action})
  endif()
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_REGULAR_EXPRESSION "\nnot run: ")
  if(action STREQUAL "timeout")
    set_tests_properties(${name} PROPERTIES TIMEOUT 0.2)
  elseif(action STREQUAL "disabled")
    set_tests_properties(${name} PROPERTIES DISABLED ON)
  endif()
endforeach()
END
  # A test or a build command. It hangs if the file `hang` names it.
  cat >source/act <<'END'
cd "$1"
echo "$2" >>started
xml=build/results/$2.xml
case $2 in */*) mkdir -p "${xml%/*}" && echo '<testsuites>' >"$xml" ;; *) xml=/dev/null ;; esac
if grep -qsx "$2" hang; then
  if [ -e deaf ]; then trap '' TERM; fi
  echo $$ >hung
  exec sleep 30
fi
echo '</testsuites>' >>"$xml"
case $3 in
  crash) rm "$xml" && echo $$ >source/core && kill -KILL $$ ;;
  timeout) rm "$xml" && exec sleep 30 ;;
  skip) printf '\nnot run: no reason\n' ;;
  cuda)
    if [ ! -e no-gpu ] && [ ! -e broken-gpu ]; then exit 0; fi
    if [ "${AMPGUARD_REQUIRE_CUDA:-0}" != 0 ]; then exit 1; fi
    printf '\nnot run: no GPU\n' ;;
esac
END
  cat >source/bench <<'END'
#!/bin/sh
echo '{' >"$4"
if grep -qsx bench hang; then echo $$ >hung && exec sleep 30; fi
echo '}' >>"$4"
END
  chmod +x run source/bench
}

call() { status=0 && ./run "$@" >output 2>&1 || status=$?; }
# Carries on after a failure, so that one run shows all of them.
expect() {
  local claim=$1
  shift
  if "$@" >/dev/null 2>&1; then echo "ok: $claim"; else echo "FAILED: $claim" && tail -n 5 output | sed 's/^/    /'; fi
}
ended() { ((status == $1)) && grep -q -- "${2:-}" output; }
ran() { [[ $(grep -cx "$1" started) == "$2" ]]; }
packed() { tar -xzOf ampguard-results.tar.gz --wildcards "results/$1"; }
holds() { [[ $(packed "$1") == *"$2"* ]]; }
lacks() { packed '*.xml' && ! packed "$1"; }
# The gate blocks on a failure in any XML file.
blocks() { holds '*.xml' '<failure'; }
passes() { ended 0 && packed '*.xml' && ! blocks; }
eventually() {
  for _ in {1..400}; do
    ! "$@" || return 0
    sleep 0.05
  done
  return 1
}
gone() { [[ -s hung ]] && ! grep -qs '^State:.[^Z]' "/proc/$(<hung)/status"; }
hung_or_over() { [[ -s hung ]] || ! kill -0 $! 2>/dev/null; }
hang_in() {
  echo "$1" >hang
  rm -f hung timer
  ./run "${@:2}" >output 2>&1 &
  eventually hung_or_over
}
reap() {
  status=0 && wait $! 2>/dev/null || status=$?
  rm -f hang late serial
}
# Usage: kill_in NAME ARGUMENT...   Sends SIGKILL to run while NAME is running.
kill_in() {
  hang_in "$@"
  [[ ! -s hung ]] || kill -KILL $!
  reap
}
# Usage: cut_in NAME ARGUMENT...   Lets the time run out while NAME is running. SIGALRM is how timeout learns of that.
cut_in() {
  touch serial
  hang_in "$@" --minutes 9
  [[ ! -s hung ]] || { touch late && kill -ALRM "$(<timer)"; }
  reap
}

test_resuming() {
  bundle lib:unit/host:pass cases:a/cpu:crash cases:b/cpu:timeout cases:c/cpu:pass cases:d/cpu:pass
  touch deaf
  cut_in d/cpu
  expect "the limit asks for another call" ended 75 'same command again'
  expect "a paused archive blocks" holds step-cases.xml '<failure'
  expect "a test that was cut off is ended" eventually gone
  expect "it leaves no half-written file" lacks d/cpu.xml
  expect "it leaves no false crash" lacks ctest-cases/d/cpu.xml
  call --minutes 9
  expect "a failure from an earlier call fails the command" ended 1 'FAILED: a/cpu'
  for name in unit/host a/cpu b/cpu c/cpu; do expect "$name is not repeated" ran "$name" 1; done
  expect "the test that was cut off is run again" ran d/cpu 2
  expect "its result is whole" holds d/cpu.xml '</testsuites>'
  expect "the crash is kept" holds ctest-cases/a/cpu.xml '<failure'
  expect "the timeout is kept" holds ctest-cases/b/cpu.xml '<failure message="Timeout"'
}

test_paused_build() {
  bundle cases:a/cpu:pass
  cut_in late cases
  expect "a build pauses" ended 75
  call --minutes 9 cases
  expect "the command passes in the end" passes
  expect "the build was resumed" ran early 1
}

# Usage: never_fits NAME STEP
never_fits() {
  bundle cases:a/cpu:pass cases:b/cpu:pass
  for _ in 1 2 3; do
    cut_in "$@"
    ((status == 75)) || break
  done
  expect "what can never fit fails" ended 1 'does not fit the time limit'
  expect "it blocks" blocks
}
test_endless_test() { never_fits a/cpu cases && expect "the archive names it" holds ctest-cases/a/cpu.xml Timeout; }
test_endless_build() { never_fits late build; }
test_endless_bench() { never_fits bench bench && expect "no half-written figures are packed" lacks '*.json'; }

# On the real clock. It does not matter how far the call gets.
test_real_limit() {
  bundle cases:a/cpu:pass
  echo early >hang
  call --minutes 0.04
  expect "the limit ends a call" grep -E 'same command again|does not fit the time limit' output
  expect "the archive blocks" blocks
}

test_steps() {
  bundle lib:unit/host:pass cases:a/cpu:pass cases:a/simulated:skip cases:b/simulated:disabled sanitizer:s/race:pass
  call
  expect "the default steps pass, skipped tests included" passes
  call --out . cases sanitizer bench
  expect "so do the others" passes
  expect "a command that is done starts afresh" ran a/cpu 2
  expect "the sanitizer ran" ran s/race 1
  expect "earlier steps' results stay" packed unit/host.xml
  expect "the benchmark is packed" holds bench-cuda.json '}'
  for minutes in 0 0.0 -1 ten ''; do
    call --minutes "$minutes"
    expect "--minutes '$minutes' is refused" ended 2 'needs a number'
  done
}

test_gpu() {
  bundle cases:a/cuda:cuda lib:b/cuda:skip kernels:c/host:missing
  touch no-gpu
  call
  expect "no GPU is an error" ended 2 'no GPU'
  expect "it comes before the build" test ! -e started
  expect "it blocks" holds step-cases.xml '<failure'
  call build
  expect "build needs no GPU" ended 0
  AMPGUARD_REQUIRE_CUDA=0 call cases
  expect "a rehearsal passes and says what it is" ended 0 'not a GPU run'
  mv no-gpu broken-gpu
  call cases
  expect "a GPU that is listed but unusable fails" ended 1
  call tests
  expect "a skipped cuda test fails" holds ctest-tests/b/cuda.xml '<failure'
  expect "a missing program fails" holds ctest-tests/c/host.xml '<failure'
}

test_killing() {
  bundle lib:unit/host:pass cases:a/cpu:pass
  call
  kill_in a/cpu cases
  expect "the archive blocks after SIGKILL" blocks
  expect "the test ends with the script" eventually gone
  call tests
  expect "the half-written file is not packed later" lacks a/cpu.xml
  expect "another step does not lift the block" blocks
  call cases
  expect "passing does" passes

  mkdir bin
  cat >bin/tar <<'END'
#!/bin/sh
for word; do case $word in *.tar.gz*) echo half >"$word" ;; esac; done
exit 2
END
  chmod +x bin/tar
  PATH="$PWD/bin:$PATH" call build
  expect "a failure to pack leaves no passing or broken archive" eval '[[ ! -e ampguard-results.tar.gz ]] || blocks'
}

test_changed_sources() {
  bundle lib:unit/host:pass cases:a/cpu:pass sanitizer:s/race:pass
  call sanitizer
  kill_in a/cpu
  # As tar leaves a file from a newer bundle.
  echo two >source/input
  touch -d 2001-01-01 source/input
  call
  expect "a changed file is built, whatever its date" grep -x two build/early
  expect "other sources' results are dropped" lacks s/race.xml
  expect "their tests are run again" ran unit/host 2
  echo 'message(FATAL_ERROR broken)' >>source/CMakeLists.txt
  call
  expect "a failure to configure is reported" ended 2 'configuring failed'
  expect "it blocks" blocks
}

scenario() {
  mkdir "$scratch/$1 bundle"
  (cd "$scratch/$1 bundle" && "test_$1" && echo "ok: ran to its end" || echo "FAILED: it stopped early") 2>&1 |
    sed "s/^/$1: /" >"$scratch/$1.report"
}

for name in resuming paused_build endless_{test,build,bench} real_limit steps gpu killing changed_sources; do
  scenario "$name" &
done
wait
if grep -hv '^[a-z_]*: ok: ' "$scratch"/*.report; then exit 1; fi
echo "run_test: $(cat "$scratch"/*.report | wc -l) checks passed"
