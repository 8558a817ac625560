#!/usr/bin/env bash
# A program with no client: on USR2 it saves and exits with 42. Run it with
#   exec bridge-agent run --notify-signal USR2 --requeue-on-exit 42 -- srun bash solver.sh 1000
set -eu
state=solver-${REQUEUE_BRIDGE_RUN:-alone}.state
step=0
[ ! -e "$state" ] || step=$(cat "$state")
stop=
trap 'stop=yes' USR2

echo "solving from $step"
while [ "$step" -lt "$1" ]; do
    sleep 0.1 || true
    step=$((step + 1))
    if [ "$stop" ]; then
        echo "$step" > "$state.new" && mv "$state.new" "$state"
        echo "saved at $step"
        exit 42
    fi
done
echo "finished at step $step"
