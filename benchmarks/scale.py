"""What a stop costs as the ranks grow. `python -m benchmarks.scale [RANKS...]`

The targets: ten times the ranks cost at most twelve times the bytes, and a stop of 16,000 ranks stays under 50 MB. The
bytes vary with the time, since ranks poll while they wait.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.rig.agent import OFFLINE, Agent, run

SCRIPT = Path(__file__).parent / "workloads/ranks.py"
# Of one stop. A test holds both this workload and a real sharded fit to it.
EXCHANGES = 15


def measure(ranks, steady_seconds=10.0):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        agent = Agent(Path(folder), "--save-every=off", "--exit-grace=1h")
        try:
            env = {**agent.environ, "AGENT_PID": str(agent.process.pid)}
            done = run(*OFFLINE, sys.executable, SCRIPT, ranks, steady_seconds, cwd=folder, env=env)
        finally:
            agent.close()
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print("| Ranks | A stop | With TCP/IP headers | While training | Checkpoint | The stop took |\n" + "|---" * 6 + "|")
    for ranks in map(int, sys.argv[1:] or (160, 1600, 16_000)):
        found = measure(ranks)
        sizes = (f"{found[name] / 1e6:.2f} MB" for name in ("stop_bytes", "with_headers"))
        cells = f"{ranks:,}", *sizes, f"{found['steady'] / 1e3:.0f} kB/s", f"{found['checkpoint'] / 1e6:.2f} MB"
        print(f"| {' | '.join(cells)} | {found['seconds']:.0f} s |", flush=True)
