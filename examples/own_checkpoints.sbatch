#!/usr/bin/env -S bridge-agent run --recover --checkpoints out/*.json -- bash
#SBATCH --time=04:00:00
srun --container-image=./train.sqsh \
    python own_checkpoints.py ${REQUEUE_BRIDGE_CHECKPOINT:+--resume "$REQUEUE_BRIDGE_CHECKPOINT"} "$@"
