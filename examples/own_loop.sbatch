#!/usr/bin/env -S bridge-agent run --recover -- bash
#SBATCH --time=04:00:00 --nodes=2 --ntasks-per-node=1
set -eo pipefail
srun --container-image=./train.sqsh torchrun --nnodes=2 --nproc-per-node=1 \
    --rdzv-backend=c10d --rdzv-endpoint="$SLURMD_NODENAME" own_loop.py "$@"
