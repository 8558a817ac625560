"""Gives a command that a resumed fit depends on its random start again, and tells the client of a framework's import.

The bundle runs a copy of this file as each Python of the job starts, so it imports nothing of ours, and little else
until it is needed. `random`, NumPy and PyTorch are seeded as they are imported, which a script's own seed overrides.
So are the generators that NumPy makes without a seed.

A start is a file in the run's folder. A process takes the start that it had in an earlier launch, or else makes a new
one; no two processes of a launch get the same. The file's name and its newest `seed` line give the seed, and a process
adds such a line unless a fit depends on the last. That is so where a loop has saved the random state of the process or
of one that it started (`kept`), and where the process had ended (`done`) before a loop began that has saved.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MODULE = "requeue_bridge_start"
_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_RANKS = ("SLURM_PROCID", "RANK", "LOCAL_RANK", "NODE_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# These draw nothing that lasts, and a script may call them every second. Workers are seeded by their parent.
_PASSED_OVER = (
    r"(bridge-(requeue|agent)|pip3?)$|import sys; sys.path\[0\] = '/.requeue|from multiprocessing\.\w+ import \w*main"
)
# The starts of this process and of those that it was started by.
_FAMILY = "REQUEUE_BRIDGE_STARTS"
# A folder beside the starts, with a file for each loop that has saved: its launch and its beginning.
_LOOPS = "loops"
_MAX_FILES = 10_000
_MAX_SCRIPT_BYTES = 1 << 20
_PLACEMENT = (
    r"SLURM|REQUEUE_BRIDGE_(?!STAGE)|MASTER_|CUDA_|NCCL_|TORCHELASTIC|OMPI?_|PYTHON"
    r"|(\w+_)?(RANK|WORLD_SIZE|PATH)$|(HOSTNAME|TMPDIR|PWD|_)$"
)
# These two only find a command's own start again. A wrong guess costs less here than a start that is not found.
_NOISE = (
    r"(?<![\d.])(20\d\d([-_/.]?)[01]\d\2[0-3]\d([-_/T ]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?(\.\d+)?)?"
    r"|\d\d[-_:]\d\d[-_:]\d\d|\d{9,}(\.\d+)?)(?!\d)"
    r"|(?<![a-zA-Z0-9])([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,})(?![a-zA-Z0-9])"
    r"|(?<![a-zA-Z0-9])tmp[a-z0-9_]{8}(?![a-zA-Z0-9])"
)
LIMITS = (
    r"(^|_)((max|min|num|n|total|train|training)_(train_|training_)?(epochs?|steps|iters|iterations|time)"
    r"|limit_\w+_batches"
    r"|steps_per_epoch|batch_?size(_\w+)?|(num|n)_(workers|gpus|devices|procs|replicas)|world_size|nproc\w*"
    r"|accumulate_grad_batches|wall_?time)$"
    r"|^(epochs?|steps|iters|bs|batch|workers|gpus|devices|nodes|num_nodes)$"
)

# The seeds that this process was given, by module.
given: dict[str, int] = {}
# By the function that asked: how many unseeded generators of NumPy's it has made.
asked: dict[str, int] = {}
# Set by the client: the process is ending, but its work is not.
interrupted = False
# By module: the function to call once that has been imported, as `module:name`.
_after_import: dict[str, str] = {}
_words: list[str] | None = None
_command: list[str] | None = None
_start: str | None = None
_salt = _renewed = ""
_process = os.getpid()


def masked(text: str) -> str:
    """Without what looks like a time or an id."""
    import re

    text, job = re.sub(_NOISE, "*", text), os.environ.get("SLURM_JOB_ID", "")
    return re.sub(rf"(?<![\d.]){job}(?![\d]|\.\d)", "*", text) if job.isdigit() and len(job) > 3 else text


def name_of(word: str) -> str:
    """`max_epochs` for `--trainer.max-epochs=3`; empty for a word that sets nothing."""
    return word.partition("=")[0].strip("-+").rpartition(".")[2].replace("-", "_").lower() if "=" in word else ""


def words() -> list[str]:
    """The program, and its arguments with each option joined to its value."""
    global _words
    if _words is None:
        given_words = (getattr(sys, "orig_argv", None) or _command_line())[1:]
        while given_words and given_words[0].startswith("-"):
            given_words = given_words[2:] if given_words[0] in ("-X", "-W") else given_words[1:]
        _words = joined(given_words)
    return _words


def joined(argv: list[str]) -> list[str]:
    program, *arguments = argv or ["python"]
    # The script may change its directory.
    found = [os.path.abspath(program) if os.path.isfile(program) else program]
    for word in arguments:
        joins = found[1:] and found[-1].startswith("-") and "=" not in found[-1] and not word.startswith("--")
        found.append(f"{found.pop()}={word}" if joins else word)
    return found


def variables_in(program: str) -> set[str]:
    """The environment variables that a file names, or else this code."""
    import re

    if os.path.isfile(program):
        with open(program, encoding="utf-8", errors="replace") as script:
            program = script.read(_MAX_SCRIPT_BYTES)
    return {*re.findall(r"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*['"](\w+)""", program)}


def command() -> list[str]:
    """The `words`, and the variables that the script names, as they were when this was first asked."""
    global _command
    if _command is None:
        import re

        program, *arguments = words()
        named = sorted({"REQUEUE_BRIDGE_STAGE", *variables_in(program)} & os.environ.keys())
        variables = [f"{name}={os.environ[name]}" for name in named if not re.match(_PLACEMENT, name)]
        _command = [os.path.basename(program) if os.path.isfile(program) else program, *arguments, *variables]
    return _command


def keep() -> None:
    """A loop is about to save this process's random state."""
    import contextlib

    # A job that was submitted from inside another also has names of that one's.
    for name in os.environ.get(_FAMILY, "").split():
        with contextlib.suppress(OSError), open(f"{_folder()}/{name}", "r+") as file:
            if "kept" not in file.read().splitlines():
                file.write("kept\n")


def keep_those_done_by(began: float) -> None:
    """A loop that began at that time has a checkpoint to resume from."""
    import contextlib

    with contextlib.suppress(OSError):
        if os.path.isdir(_folder()):
            os.makedirs(f"{_folder()}/{_LOOPS}", 0o700, exist_ok=True)
            _create(f"{_folder()}/{_LOOPS}/{_launch()} {began}", "")


def _folder() -> str:
    return os.path.join(os.environ["REQUEUE_BRIDGE_RUN_FOLDER"], "starts")


def _launch() -> str:
    """Within an attempt the agent may launch the command again."""
    attempt, again = int(os.environ["REQUEUE_BRIDGE_ATTEMPT"]), int(os.environ.get("REQUEUE_BRIDGE_LAUNCH", 1))
    return f"{attempt:06}" + f"_{again:04}" * (again > 1)


def _command_line() -> list[str]:
    with open("/proc/self/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def _digest(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _take_start() -> tuple[str, str]:
    """The path of this process's start, or "" for one that gets none; and its `seed` line."""
    import re

    words = command()
    if re.match(_PASSED_OVER, words[0]):
        return "", ""
    rank = [os.environ.get(name, "0") for name in _RANKS]
    for folder in (_folder(), os.path.join(_folder(), _digest(masked(words[0]), rank))):
        os.makedirs(folder, 0o700, exist_ok=True)
    names = set(os.listdir(folder))
    # torchrun may start its ranks again.
    launch = f"{_launch()}-{_restarts(folder, _launch(), names):03}"
    alike = _digest([masked(word) for word in words if not re.search(LIMITS, name_of(word))])
    # Digests, because a command line may hold a secret.
    mine, fresh = [_digest(word) for word in words], f"seed {launch}"
    earlier = [name for name in sorted(names) if "@" not in name and not name.startswith(launch)]
    free = [name for name in earlier if f"{name}@{launch}" not in names]
    for name, lines in _candidates(folder, free, alike, mine):
        if _create(f"{folder}/{name}@{launch}", ""):
            for old in (other for other in names if other.startswith(f"{name}@")):
                os.unlink(f"{folder}/{old}")
            salt = _needed(lines)
            _append(f"{folder}/{name}", *[fresh] * (salt is None), " ".join(mine))
            return f"{folder}/{name}", fresh if salt is None else salt
    for number in range(sum(name.startswith(f"{launch}.{alike}") for name in names), _MAX_FILES - len(names)):
        if _create(path := f"{folder}/{launch}.{alike}.{number:05}", f"{fresh}\n{' '.join(mine)}\n"):
            return path, fresh
    return "", ""


def _needed(lines: list[str]) -> str | None:
    """A start's newest `seed` line, if a fit depends on it. One of format 2 has none, and may be needed."""
    seeds = [at for at, line in enumerate(lines) if line.startswith("seed ")]
    if not seeds:
        return ""
    since, folder = lines[seeds[-1] :], f"{_folder()}/{_LOOPS}"
    if "kept" in since:
        return since[0]
    ends = [line.split()[1:] for line in since if line.startswith("done ")]
    loops = [name.split() for name in os.listdir(folder)] if ends and os.path.isdir(folder) else []
    came_first = any(end[0] == loop[0] and float(end[1]) <= float(loop[1]) for end in ends for loop in loops)
    return since[0] if came_first else None


def _restarts(folder: str, launch: str, names: set[str]) -> int:
    """By torchrun, which does not count one that another node's failure has caused."""
    counted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    # Each rank that it starts leads a session.
    if not (may_restart and os.environ.get("GROUP_WORLD_SIZE", "1") != "1" and (rank := os.getsid(0))):
        return counted
    with open(f"/proc/{rank}/stat", "rb") as file:
        parent = int(file.read().rpartition(b")")[2].split()[1])
    torchrun = f"@{launch}-{os.uname().nodename}-{parent}-"
    _create(f"{folder}/{torchrun}{rank}", "")
    return max(counted, sum(name.startswith(torchrun) for name in names - {f"{torchrun}{rank}"}))


def _candidates(folder: str, free: list[str], alike: str, mine: list[str]) -> list[tuple[str, list[str]]]:
    """The starts that may be this command's, the likeliest first, each with its lines."""
    similar = [name for name in free if name.split(".")[1] == alike]
    distance, lines = {}, {}
    for name in similar or free:
        with open(f"{folder}/{name}") as file:
            lines[name] = file.read().splitlines() or [""]
        commands = (line.split() for line in lines[name] if not line.startswith(("seed", "kept", "done")))
        distance[name] = min((len({*words} ^ {*mine}) for words in commands), default=len(mine))
    least = min(distance.values(), default=0)
    # Under other arguments, work that was cut off is being taken up. Work that was done is being skipped.
    return [
        (name, lines[name])
        for name in distance
        if distance[name] == least and (similar or not least or not lines[name][-1].startswith("done"))
    ]


def _create(path: str, text: str) -> bool:
    try:
        with open(path, "x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def _append(path: str, *lines: str) -> None:
    with open(path, "a") as file:
        file.write("".join(f"{line}\n" for line in lines))


def _note_the_end(path: str, launch: str) -> None:
    import contextlib
    import time

    if os.getpid() == _process and not interrupted and not hasattr(sys, "last_value"):
        with contextlib.suppress(OSError):
            _append(path, f"done {launch} {time.time()}")


def _seed(name: str) -> None:
    global _start, _salt
    if os.getpid() != _process:
        # Forked workers that each import the module would all draw the same.
        return
    try:
        if _start is None:
            import atexit

            # Taking it imports modules, and one of them may be `random`.
            _start = ""
            _start, _salt = _take_start()
            if _start:
                atexit.register(_note_the_end, _start, _launch())
                os.environ[_FAMILY] = f"{os.environ.get(_FAMILY, '')} {os.path.relpath(_start, _folder())}"
        if _start:
            run = os.environ["REQUEUE_BRIDGE_RUN"], os.environ.get("REQUEUE_BRIDGE_RUN_BEGAN")
            key = [*_start.split("/")[-2:], *filter(None, [_salt])]
            given[name] = _seed_from(name, _digest(run, key, name))
            if name == "numpy.random":
                _seed_new_generators(sys.modules["numpy.random.bit_generator"], _digest(run, key))
    except Exception:
        # The script must start all the same. If its data then differs, the client says so.
        given.pop(name, None)


def renew(key: str) -> None:
    """Leave the numbers of this start for others, which the same `key` gives again."""
    global _renewed
    _renewed = key
    for name, number in given.items():
        _seed_from(name, _digest(number, key))


def _seed_from(name: str, digest: str) -> int:
    # NumPy takes 32 bits.
    number = int(digest[: 8 if "numpy" in name else 15], 16)
    getattr(sys.modules[name], _SEEDERS[name])(number)
    return number


def _seed_new_generators(module: Any, seed: str) -> None:
    """`default_rng()` and `RandomState()` ask this module for the system's entropy, and libraries split with those."""
    from_the_system = module.randbits

    def randbits(count: int) -> Any:
        frame = sys._getframe(1)
        if os.getpid() != _process or _continues_a_study(frame):
            return from_the_system(count)
        asker = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        asked[asker] = asked.get(asker, 0) + 1
        return int("".join(_digest(seed + _renewed, asker, asked[asker], part) for part in range(2)), 16) % (1 << count)

    module.randbits = randbits


def _continues_a_study(frame: Any) -> bool:
    """An Optuna study that is stored remembers its trials, and with the same start would try them all again."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("optuna."):
        if (storage := getattr(frame.f_locals.get("study"), "_storage", None)) is not None:
            return type(storage).__name__ != "InMemoryStorage"
        frame = frame.f_back
    return False


class _Finder:
    """Finds nothing itself, and has the loader that another finder gives tell us once the module has run."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if (name not in _SEEDERS and name not in _after_import) or name in given or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (finder for finder in list(sys.meta_path) if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._asking.discard(name)
        # A loader that is a class serves many modules.
        if spec is not None and hasattr(spec.loader, "__dict__") and not isinstance(spec.loader, type):
            _follow_loading(spec.loader, name)
        return spec


def _follow_loading(loader: Any, name: str) -> None:
    run = loader.exec_module

    def exec_module(module: Any) -> None:
        loader.exec_module = run
        run(module)
        if module.__name__ == name:
            _loaded(name)

    loader.exec_module = exec_module


def _loaded(name: str) -> None:
    if name in _SEEDERS:
        return _seed(name)
    try:
        module, function = _after_import[name].split(":")
        getattr(__import__(module, fromlist=[function]), function)()
    except Exception as error:
        print(
            f"requeue-bridge: warning: training with {name} will neither save at a stop nor resume by itself "
            f"({type(error).__name__}: {error}); please report this as a bug",
            file=sys.stderr,
        )


def is_of_the_job() -> bool:
    """A job that was submitted from inside inherits the variables, but is no part of this run."""
    jobs = os.environ.get("REQUEUE_BRIDGE_JOB_IDS", "").split(",")
    return "REQUEUE_BRIDGE_RUN_FOLDER" in os.environ and os.environ.get("SLURM_JOB_ID", jobs[0]) in jobs


def install(after_import: dict[str, str]) -> None:
    """Safe to repeat."""
    _after_import.update(after_import)
    ours = is_of_the_job()
    if ours and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        for name in {*_SEEDERS, *_after_import} & sys.modules.keys():
            _loaded(name)
    if ours and any(word.replace("_", "-").startswith("--max-restarts") for word in getattr(sys, "argv", ())):
        # In the store that torchrun keeps, the ranks that it restarts would find the addresses of those before them.
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def running() -> Any:
    """The copy of this module that the bundle has run in this process; without one, this one."""
    return sys.modules.get(MODULE) or sys.modules[__name__]
