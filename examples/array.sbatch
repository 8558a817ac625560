#!/usr/bin/env -S bridge-agent run --recover -- bash
#SBATCH --time=04:00:00 --array=1-2 --output=seed-%a.log
set -eo pipefail
srun python loop.py 200 "$SLURM_ARRAY_TASK_ID"
