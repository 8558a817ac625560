"""What a rank is taken to be doing, in real waits of many kinds; and what the ranks' stances add up to."""

import sys

import pytest

from bridge_client._protocol.files import ExitRecord, Sample, Stance
from host_agent.core.records import Failure, Fault
from host_agent.runtime import stacks, timeouts
from host_agent.runtime.reports import Report
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.selection import full_except

UNCLEAR, WAITS, STUCK, DEADLOCKED = Stance
SCRIPT = """
import concurrent.futures, hashlib, multiprocessing, os, queue, socket, subprocess, sys, threading, time, types
from bridge_client._health.children import Children
from bridge_client._health.standstill import Standstill

def block():
    threading.Event().wait()

def beside(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()

def long_ago(work, *arguments):
    beside(work, *arguments)
    time.sleep(2.5)

def compute():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

def tick(seconds, work=int):
    while not threading.Event().wait(seconds):
        work()

def sleep_for_ever():
    while True:
        time.sleep(1)

def nccl_is_pending():
    dump = lambda *_: '{{"pg_status": {{"0": {{"last_enqueued_collective": "8", "last_completed_collective": "7"}}}}}}'
    native = types.SimpleNamespace(_dump_nccl_trace_json=dump)
    sys.modules["torch"] = types.SimpleNamespace(_C=types.SimpleNamespace(_distributed_c10d=native))

def load(item):
    import torch
    rows = type("Rows", (), dict(__len__=lambda _: 2, __getitem__=lambda _, at: at or item()))
    batches = iter(torch.utils.data.DataLoader(rows(), num_workers=2))
    begun.set()
    next(batches)

def judge():
    begun.wait()
    standstill = Standstill()
    for _ in range(40):
        time.sleep(0.25)
        standstill.look(threading.main_thread(), 0)
        if _ >= 11 and standstill.stance >= {expected}:
            break
    print(standstill.stance.name, flush=True)
    (children := Children()).are_at_work(True)
    children.end()
    os._exit(0)

near, far = socket.socketpair()
begun = threading.Event()
threading.Thread(target=judge, name="requeue-bridge-health", daemon=True).start()
{before}
{wait}
"""
WAITS_OF = {
    "an event": ("", "block()", DEADLOCKED),
    "a sleep of hours": ("", "time.sleep(9999)", DEADLOCKED),
    "a loop that only sleeps": ("", "sleep_for_ever()", DEADLOCKED),
    "an event, beside a progress bar": ("import tqdm; bar = tqdm.tqdm()", "block()", DEADLOCKED),
    "an event, beside a busy thread of ours": (
        "threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha256', b'', b'', 10**9), name='requeue-bridge').start()",
        "block()",
        DEADLOCKED,
    ),
    "an event, beside a tracker": ("long_ago(tick, 10)", "block()", STUCK),
    "a lock that native code may hold": ("(lock := threading.Lock()).acquire()", "lock.acquire()", STUCK),
    "a future that nothing will complete": ("", "concurrent.futures.Future().result()", STUCK),
    "a loader's deadlocked worker": (None, "load(block)", STUCK),
    "a spin behind NCCL's collective": ("nccl_is_pending()", "compute()", WAITS),
    "a computation": ("", "compute()", UNCLEAR),
    "a sleep of minutes": ("", "time.sleep(400)", UNCLEAR),
    "an event with a timeout": ("", "threading.Event().wait(400)", UNCLEAR),
    "a poll for a file": ("", "while not os.path.exists('/none'):\n    time.sleep(1)", UNCLEAR),
    "a silent server": ("", "near.recv(1)", UNCLEAR),
    "a silent server, with a collective open": ("nccl_is_pending()", "near.recv(1)", UNCLEAR),
    "storage that does not answer": ("", "os.read(os.pipe()[0], 1)", UNCLEAR),
    "a subprocess": ("", "subprocess.run(['sleep', '9999'])", UNCLEAR),
    "another process's event": ("", "multiprocessing.Event().wait()", UNCLEAR),
    "a thread that computes": ("long_ago(compute)", "block()", UNCLEAR),
    "a child that computes": ("multiprocessing.Process(target=compute).start()", "block()", UNCLEAR),
    "a new thread's download": ("beside(near.recv, 1)", "block()", UNCLEAR),
    "an old thread's download": ("long_ago(near.recv, 1)", "queue.Queue().get()", UNCLEAR),
    "an executor's download": ("", "concurrent.futures.ThreadPoolExecutor().submit(near.recv, 1).result()", UNCLEAR),
    "a loader's worker on slow storage": (None, "load(lambda: near.recv(1))", UNCLEAR),
}
COSTLY = [name for name, (before, wait, _) in WAITS_OF.items() if before is None or "compute" in before + wait]


@pytest.mark.parametrize("name", full_except(WAITS_OF, *WAITS_OF.keys() - COSTLY, "a spin behind NCCL's collective"))
def test_only_a_rank_that_waits_for_itself_is_stuck(tmp_path, name):
    before, wait, expected = WAITS_OF[name]
    before = "" if before is None else f"{before}\nbegun.set()"
    (tmp_path / "script.py").write_text(SCRIPT.format(before=before, wait=wait, expected=int(expected)))
    done = run(sys.executable, tmp_path / "script.py", cwd=tools.CHECKOUT, timeout=120)
    assert done.stdout.strip() == expected.name, done.stderr


CROWDED = """
import hashlib, os, threading, time
from bridge_client._health import kernel

def poll():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while True:
        time.sleep(0.01)

def queued(thread):
    return int(open(f"/proc/self/task/{thread.native_id}/schedstat").read().split()[1]) / 1e9

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
work = ("sha256", b"", b"", 10**9)
threads = [threading.Thread(target=hashlib.pbkdf2_hmac, args=work) for _ in range(3)] + [threading.Thread(target=poll)]
for thread in threads:
    thread.start()
while min(map(queued, threads)) < 1:
    time.sleep(0.1)
print(*(kernel.seconds(os.getpid(), one.native_id) for one in threads), flush=True)
os._exit(0)
"""


def test_on_a_crowded_core_a_thread_that_computes_is_at_work_and_one_that_polls_is_not():
    done = run(sys.executable, "-c", CROWDED, cwd=tools.CHECKOUT, timeout=120)
    *computing, polling = map(float, done.stdout.split())
    assert min(computing) > 1 and polling < 0.1, done.stdout


def samples(*stances, size=None, **last):
    """The last has begun one collective less."""
    made = [Sample(1.0, 50, 9, False, stance, size or len(stances)) for stance in stances]
    vars(made[-1]).update({"collectives": 8, **last})
    return made


@pytest.mark.parametrize(
    ("given", "dormant", "hung_from"),
    [
        (samples(WAITS, WAITS, DEADLOCKED), 0, DEADLOCKED),
        (samples(WAITS, STUCK), 0, STUCK),
        (samples(WAITS, WAITS, collectives=9), 0, STUCK),
        (samples(WAITS, size=2), 1, STUCK),
        # With no flight recorder.
        (samples(STUCK, DEADLOCKED), 0, DEADLOCKED),
        (samples(STUCK, UNCLEAR), 0, None),
        (samples(WAITS, UNCLEAR), 0, None),
        (samples(WAITS, UNCLEAR, DEADLOCKED, collectives=9), 0, None),
        (samples(WAITS, WAITS), 0, None),
        (samples(WAITS, DEADLOCKED, size=3), 0, None),
        (samples(WAITS, DEADLOCKED, moving=True), 0, None),
        (samples(WAITS, DEADLOCKED, beats=2), 0, None),
        (samples(DEADLOCKED, DEADLOCKED, collectives=9), 0, None),
        (samples(DEADLOCKED), 0, None),
    ],
)
def test_a_hang_is_clear_only_if_every_rank_is_accounted_for(given, dormant, hung_from):
    assert next((one for one in (DEADLOCKED, STUCK) if stacks.evidence(given, dormant, one)), None) is hung_from


def ranks(*stances):
    records = [ExitRecord(rank, f"node{rank}", rank, in_loop=True) for rank in range(len(stances))]
    return [Report(one, Sample() if its is None else Sample(1.0, stance=its), "") for one, its in zip(records, stances)]


WATCHDOG = "[rank0]:[E ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL"
ABORTED, GLOO = "it was killed by SIGABRT", "RuntimeError: [/gloo/x.cc:78] Timed out waiting 9000ms for recv operation"


@pytest.mark.parametrize(
    ("text", "log", "reports", "rank"),
    [
        (ABORTED, WATCHDOG, ranks(None, None), 1),
        (ABORTED, WATCHDOG, ranks(WAITS, WAITS, UNCLEAR, WAITS), 2),
        (ABORTED, WATCHDOG, ranks(WAITS, None, WAITS), 1),
        (ABORTED, "", ranks(WAITS, WAITS, STUCK), 2),
        (GLOO, "", ranks(WAITS, WAITS, STUCK), 2),
        (ABORTED, WATCHDOG, ranks(WAITS, WAITS), None),
        (ABORTED, WATCHDOG, ranks(None, None, None), None),
        (ABORTED, WATCHDOG, [], None),
    ],
)
def test_a_timeout_blames_the_rank_behind_or_none(text, log, reports, rank):
    hang = timeouts.hang_behind(Failure("", Fault.SIGNAL, text, 0, "node0"), reports, log)
    assert (hang.fault, hang.rank, hang.node) == (Fault.HANG, rank, "" if rank is None else f"node{rank}")


@pytest.mark.parametrize(
    ("text", "log"), [(ABORTED, ""), ("it was killed by SIGKILL", WATCHDOG), ("RuntimeError: ECC error", WATCHDOG)]
)
def test_a_ranks_own_failure_stays_the_first_error(text, log):
    assert timeouts.hang_behind(Failure("", Fault.SIGNAL, text, 1, "node1"), ranks(WAITS, UNCLEAR), log) is None
