"""Each system's batch script. None runs in a container, where Lightning's own requeue would find no `scontrol`."""

SAVE_SECONDS, HANG_SECONDS = 60, 20
OURS = "requeue-bridge"

_OPTIONS = f"--recover --save-every {SAVE_SECONDS}s --hang-timeout {HANG_SECONDS}s"
_RETRY = """#!/bin/bash
#SBATCH --signal=USR1@15
for try in 1 2 3 4 5 6 7 8 9; do
    srun --kill-on-bad-exit $PYTHON night.py {} && [ -e result ] && exit
done
exit 1
"""
SCRIPTS = {
    OURS: f"#!/usr/bin/env -S bridge-agent run {_OPTIONS} -- bash\nsrun $PYTHON night.py\n",
    "Lightning, retry loop": _RETRY.format("periodic"),
    "the same, with save_on_exception": _RETRY.format("on-exception"),
    # torchrun knows nothing of the time limit. With a store that it shares, restarted workers read stale addresses.
    "torchrun --max-restarts": """#!/bin/bash
#SBATCH --signal=B:USR1@15
trap 'scontrol requeue $SLURM_JOB_ID' USR1
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun $PYTHON -m torch.distributed.run --nnodes=2 --max-restarts=9 --monitor-interval=0.1 \\
    --rdzv-backend=c10d --rdzv-endpoint=$SLURMD_NODENAME:29400 night.py periodic &
wait
""",
}
