#!/usr/bin/env bash
# Usage: char_lstm_test.sh CHAR_LSTM
set -euo pipefail
program=$(realpath "$1")
cd "$TEST_TMPDIR"
for line in $(seq 200); do echo "Line $line of a text that repeats itself."; done >text
train() { "$program" text --hidden 16 --precision fp16 --accumulate 2 "$@"; }
set -x

unbroken=$(train --epochs 6 --log log)
# A model that has learnt nothing scores log(256) = 5.5.
[[ $unbroken == "validation loss "[0-4].* ]]
[[ $(grep -c '"event":"epoch"' log) == 6 ]]
train --epochs 2 --checkpoint saved
[[ $(train --epochs 6 --checkpoint saved --resume) == "$unbroken" ]]
[[ $(train --epochs 6 --swa-from 3) != "$unbroken" ]]

[[ $(train --checkpoint saved 2>&1) == *"saved exists"* ]]
[[ $(train --precision fp8 2>&1) == *"but is fp8"* ]]
[[ $(train --accumulate 0 2>&1) == *"accumulate must be at least 1, but is 0"* ]]
echo short >text
[[ $(train 2>&1) == *"has 6 bytes"* ]]
