#!/usr/bin/env bash
# A loop in any language can do this with the bridge-requeue command.
set -euo pipefail
step=0
checkpoint=$(bridge-requeue status | sed -n 's/^checkpoint: //p')
[ "$checkpoint" = - ] || step=$(cat "$checkpoint")

echo "starting at step $step"
while [ "$step" -lt "$1" ]; do
    sleep 0.1
    step=$((step + 1))
    checkpoint=$REQUEUE_BRIDGE_RUN_FOLDER/step-$step
    if bridge-requeue due; then
        echo "$step" > "$checkpoint"
        bridge-requeue --checkpoint "$checkpoint" --step "$step"
        exit 75
    elif bridge-requeue save-due; then
        echo "$step" > "$checkpoint"
        bridge-requeue record --checkpoint "$checkpoint" --step "$step"
    fi
done
echo "finished at step $step"
