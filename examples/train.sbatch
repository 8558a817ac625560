#!/usr/bin/env -S bridge-agent run --recover -- bash
#SBATCH --time=04:00:00 --nodes=2 --ntasks-per-node=1
set -eo pipefail
srun --container-image=./train.sqsh python train.py "$@"
