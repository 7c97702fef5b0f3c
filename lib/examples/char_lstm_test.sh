#!/usr/bin/env bash
# Usage: char_lstm_test.sh CHAR_LSTM MPIEXEC
set -euo pipefail
program=$(realpath "$1")
mpiexec=$(realpath "$2")
export UCX_TLS=self,sm UCX_MEM_EVENTS=no FI_PROVIDER=shm OMP_NUM_THREADS=1
cd "$TEST_TMPDIR"
for line in $(seq 200); do echo "Line $line of a text that repeats itself."; done >text
train() { "$program" text --hidden 16 --precision fp16 --accumulate 2 "$@"; }
on_two_ranks() {
  "$mpiexec" -launcher fork -hosts 127.0.0.1 -iface lo -n 2 "$program" text --hidden 16 --precision fp16 --accumulate 2 "$@"
}
# Ranks add their gradients up in another order, and that is all.
agree() { awk -v a="${1##* }" -v b="${2##* }" 'BEGIN { exit !(a > 0 && (a - b) ^ 2 < 1e-4) }'; }
set -x

unbroken=$(train --epochs 6 --log log)
# A model that has learnt nothing scores log(256) = 5.5.
[[ $unbroken == "validation loss "[0-4].* ]]
[[ $(grep -c '"event":"epoch"' log) == 6 ]]
train --epochs 2 --checkpoint saved
[[ $(train --epochs 6 --checkpoint saved --resume) == "$unbroken" ]]
[[ $(train --epochs 6 --swa-from 3) != "$unbroken" ]]

agree "$(on_two_ranks --epochs 6)" "$unbroken"
on_two_ranks --epochs 3 --sharded --checkpoint shared
agree "$(train --epochs 6 --checkpoint shared --resume)" "$unbroken"

[[ $(train --checkpoint saved 2>&1) == *"saved exists"* ]]
[[ $(train --precision fp8 2>&1) == *"but is fp8"* ]]
[[ $(train --epochs -1 2>&1) == *"--epochs: it must be a whole number, but is -1"* ]]
[[ $(train --resume 2>&1) == *"--resume needs --checkpoint"* ]]
[[ $(train --help) == *"--swa-from"* ]]
[[ $(train --accumulate 0 2>&1) == *"accumulate must be at least 1, but is 0"* ]]
echo short >text
[[ $(train 2>&1) == *"has 6 bytes"* ]]
