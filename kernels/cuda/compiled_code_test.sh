#!/usr/bin/env bash
# Usage: compiled_code_test.sh CUOBJDUMP OBJECT
# Reads the machine code that nvcc made, for each architecture. Needs no GPU.
set -euo pipefail

{ "$1" --dump-resource-usage "$2" && "$1" --dump-sass "$2"; } | awk '
  function fail(text) { print "FAILED: " text; failed = 1 }
  function at_least(wanted, found, what) {
    print what ": " found + 0
    if (found < wanted) fail(what " must be at least " wanted)
  }
  /^arch = / { arch = $3 }
  /Function/ && match($0, /(unscale|measure|decide|commit|apply|reduce)_kernel/) { kernel = substr($0, RSTART, RLENGTH) " on " arch }
  /REG:.*STACK:/ {
    seen[kernel] = 1
    print kernel ":" $0
    # A spilled register goes to the stack.
    if ($0 !~ /STACK:0 / || $0 !~ /LOCAL:0 /) fail(kernel " has a stack frame or local memory")
  }
  / (LDL|STL)[. ]/ { fail(kernel " accesses local memory") }
  / LDG?\.E\.128/ { loads[kernel]++ }
  / STG?\.E\.128/ { stores[kernel]++ }
  END {
    for (kernel in seen) {
      kernels++
      # A pack is two accesses of an fp32 array and one of a narrow one. Measure reads a gradient of either kind.
      if (kernel ~ /^measure/) at_least(3, loads[kernel], "128-bit loads in " kernel)
      # Commit also reads and writes the masters, three moments, the average and the narrow weights.
      if (kernel ~ /^commit/) at_least(3 + 11, loads[kernel], "128-bit loads in " kernel)
      if (kernel ~ /^commit/) at_least(11, stores[kernel], "128-bit stores in " kernel)
      # Unscale reads a gradient of either kind and the sum so far, and writes that sum.
      if (kernel ~ /^unscale/) at_least(3 + 2, loads[kernel], "128-bit loads in " kernel)
      if (kernel ~ /^unscale/) at_least(2, stores[kernel], "128-bit stores in " kernel)
      # The apply kernel reads bytes, an fp32 or a narrow array, and the sum so far.
      if (kernel ~ /^apply/) at_least(1 + 3 + 2, loads[kernel], "128-bit loads in " kernel)
    }
    at_least(6, kernels, "kernels with machine code")
    exit failed
  }
'
