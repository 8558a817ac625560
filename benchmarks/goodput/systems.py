"""Each system's batch script. None runs in a container, where Lightning's own requeue would find no `scontrol`.

Under `save_on_exception`, the surviving rank saves in the middle of the failed step. We choose not to: that checkpoint
lacks the dead rank's random state and place in the data, and holds half a step. Rank 0 always survives here, which is
that peer's best case.
"""

import math
from typing import NamedTuple

OURS = "requeue-bridge, `--recover`"
# A collective must outwait the other rank's save, and at the start its imports.
_LEAST_HANG_SECONDS, _SAVES_IN_A_HANG = 10, 3


class System(NamedTuple):
    # For files and the command line.
    key: str
    script: str
    # The system whose undisturbed run has the same training, and for a peer the same saves.
    like: str


_AGENT = "#!/usr/bin/env -S bridge-agent run --recover -- bash\nsrun $PYTHON night_fit.py\n"
_TRIES = """for try in 1 2 3 4 5 6 7 8 9; do
    srun {} $PYTHON {} & wait $! && [ -e result ] && exit
done
exit 1
"""
# When srun ends the other rank, once one has exited.
_AT_ONCE, _AFTER_A_SAVE = "--kill-on-bad-exit", "--wait=5"
_LIGHTNING = "#!/bin/bash\n#SBATCH --signal=USR1@15\n" + _TRIES
# For those that know nothing of the time limit.
_TRAP = "#!/bin/bash\n#SBATCH --signal=B:USR1@15\ntrap 'scontrol requeue $SLURM_JOB_ID; wait' USR1\n"
# With a store that torchrun shares, restarted workers read stale addresses.
_TORCHRUN = """export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun $PYTHON -m torch.distributed.run --nnodes=2 --max-restarts=9 --monitor-interval=0.1 \\
    --rdzv-backend=c10d --rdzv-endpoint=$SLURMD_NODENAME:29400 night_fit.py periodic &
wait
"""
SYSTEMS = {
    OURS: System("ours", _AGENT, "lightning"),
    "Lightning, its own requeue and a retry loop": System(
        "lightning", _LIGHTNING.format(_AT_ONCE, "night_fit.py periodic"), "lightning"
    ),
    "Lightning with `save_on_exception`": System(
        "on-exception", _LIGHTNING.format(_AFTER_A_SAVE, "night_fit.py on-exception"), "lightning"
    ),
    "Lightning under `torchrun --max-restarts`": System("torchrun", _TRAP + _TORCHRUN, "lightning"),
    "A loop with `async_save`, and a retry loop": System(
        "async", _TRAP + _TRIES.format(_AT_ONCE, "night_async.py"), "async"
    ),
}
BY_KEY = {system.key: system for system in SYSTEMS.values()}


def best_settings(key, mtbf, stall, write):
    """A peer's period and hang limit, from what its saves cost in an undisturbed run.

    The period is Young's, however busy that keeps the disk. With `save_on_exception`, only the dead node of the five
    faults leaves no time for a save.
    """
    period = max(math.sqrt(2 * stall * mtbf * (5 if key == "on-exception" else 1)), write)
    return {"period": period, "hang_seconds": max(_LEAST_HANG_SECONDS, _SAVES_IN_A_HANG * write)}
