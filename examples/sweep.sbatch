#!/usr/bin/env -S bridge-agent run --recover -- bash
#SBATCH --time=04:00:00 --array=1-4%2 --output=seed-%a.log
set -eo pipefail
seed=$SLURM_ARRAY_TASK_ID
for part in 1 2 3; do
    bridge-requeue once prepare -- srun --container-image=./train.sqsh python prepare.py "$seed" "$part" "$@"
done
srun --container-image=./train.sqsh python sweep.py "$seed" "$@"
