#!/usr/bin/env -S bridge-agent run --recover --save-every 10m --alert ./alert.sh -- bash
#SBATCH --time=04:00:00
set -eo pipefail
srun python loop.py 300
