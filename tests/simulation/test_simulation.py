"""The core keeps its promises in the model, and the model notices a core that does not."""

import shutil
import sys

import pytest

from host_agent.core.state import MOVES
from tests.rig import tools
from tests.rig.agent import run
from tests.rig.selection import full_except
from tests.simulation import fits, own_saves
from tests.simulation.test_stories import refused_follow_up, refused_requeue
from tests.simulation.world import Broken, World

SEEDS, EXPERIMENTS, PROGRAMS = 4000, 800, 500


def test_no_seed_breaks_a_promise_and_every_move_is_made():
    moves = refused_requeue().moves | refused_follow_up().moves
    for seed in range(SEEDS):
        try:
            moves |= World(seed).play().moves
        except Broken as promise:
            pytest.fail(f"{promise}; see `python -m tests.simulation --show {seed}`")
    assert moves >= {(phase, target) for phase, targets in MOVES.items() for target in targets}


def test_no_fit_gets_the_state_of_another_and_each_finds_its_own():
    played = []
    for seed in range(EXPERIMENTS):
        try:
            played.append(fits.Experiment(seed).play())
        except Broken as promise:
            pytest.fail(f"{promise}; see `python -m tests.simulation --fits --show {seed}`")
    tellers = {one.teller for one in played if one.has_resumed and one.has_handed_back and one.members > 1}
    assert tellers == {*fits.FIRM, *fits.SOFT}


def test_a_program_that_saves_by_itself_is_neither_lost_nor_ended_in_mid_write():
    worlds = [own_saves.OwnWorld(seed) for seed in range(PROGRAMS)]
    for seed, world in enumerate(worlds):
        try:
            world.play()
        except Broken as promise:
            pytest.fail(f"{promise}; see `python -m tests.simulation --own --show {seed}`")
    assert sum(world.stops_after_a_save for world in worlds) > PROGRAMS / 10


def test_a_seed_always_tells_the_same_story():
    stories = [[], []]
    for story in stories:
        World(7, say=story.append).play()
    assert stories[0] == stories[1] != []


# The file, its text, what a slip would make of that, and the promise that this breaks.
FAULTS = {
    "a plain requeue": ("core/ending", "past_limit=cause is Cause.TIMED_OUT", "past_limit=True", "revived"),
    "a restart after the end": (
        "core/run",
        "own if unasked or own.outcome in _CLOSING else",
        "None if unasked else",
        "revived",
    ),
    "a cancel read as a time-out": ("core/job", "else Cause.CANCELLED\n\n\n", "else Cause.TIMED_OUT\n\n\n", "revived"),
    "a follow-up and a restart": (
        "core/run",
        ' or own.follow_up not in ("", job.target) or ',
        " or ",
        "revived|doubled",
    ),
    "a stop that is forgotten": ("core/ending", "elif held and state.is_stopped:", "elif False:", "revived"),
    "a stop that gives up its place": ("core/ending", "if turn.state.setup.site.can_hold:", "if False:", "lost"),
    "a release that is turned away": ("core/run", " or own.end.held or ", " or ", "lost"),
    "a second follow-up": ("core/ending", "elif held:", "elif held and cause is None:", "endless|lost|doubled"),
    "a node's failure read as a cancel": ("core/job", 'now.reason == "NodeDown"', "False", "lost"),
    "a dead node blamed on the workload": ("core/ending", "launch.nodes_alive is False", "False", "lost"),
    "a follow-up that needs a success": ("core/ending", '"afterany" if cause or overdue or ', '"afterany" if ', "lost"),
    "a crashed loop left open": ("core/loops", "if event.claim in loops.open:", "if False:", "wasteful|endless"),
    "a hang learned as a step": ("core/timing", "max(top[-1], ", "max(top[0], ", "wasteful"),
    "no time kept for the requeue": ("core/timing", "deadline - RESERVE_SECONDS, Timer", "deadline, Timer", "overrun"),
    "exit 0 taken at its word": (
        "core/policy",
        "if launch.asked is not Asked.NO:\n        return False\n    if state.cause is None:",
        "if True:",
        "false finish",
    ),
    "a crash behind a pipe": ("core/policy", "if death := launch.deaths.unhandled:", "if False:", "false finish"),
    "a step that never began": ("core/policy", "if launch.step_error and ", "if False and ", "false finish"),
    "a stage that nothing took up": (
        "core/policy",
        "if not run.is_superseded(name, begun)",
        "if False",
        "false finish",
    ),
    "a handler's exit taken for the end": (
        "core/loops",
        "    if event.signal:\n",
        "    if event.signal:\n        return\n",
        "false finish",
    ),
    "a suspension learned as a save": ("core/timing", "seconds - sum(within)", "seconds", "wasteful|lost"),
    "no patience past the limit": ("core/ending", "OVERTIME_SECONDS = 86400.0", "OVERTIME_SECONDS = 0.0", "lost"),
    "a requeue by the user ignored": ("core/run", "own.outcome in _CLOSING", "True", "lost"),
    "a deliberate exit tried again": ("core/recovery", "if failure.fault is Fault.EXIT:", "if False:", "revived"),
    "the last launch's exit": ("core/machine", "if event.launch == len(turn.state.launches):", "if True:", "lost"),
    "a bug tried for ever": ("core/recovery", "_TRIES = 3", "_TRIES = 5", "wasteful|lost"),
    "a launch beside its leftovers": ("core/recovery", "if launch.leftovers or ", "if ", "doubled"),
    "nodes that are not probed": ("core/teardown", "probes = state.setup.job.nodes > 1", "probes = False", "lost"),
    "nodes that are not cleared": ("core/teardown", "e.ClearNodes() if clears else ", "", "doubled"),
    "a launch without Slurm's word": ("core/ending", "_SILENCE_SECONDS = 5.0", "_SILENCE_SECONDS = 0.0", "revived"),
    "a launch with no time for it": (
        "core/recovery",
        " + 2 * start_up >= timing.stop_time(state))",
        " < 0)",
        "wasteful",
    ),
    "a bad node that is kept": ("core/ending", "e.Exclude(state.launch.excluded) if ", "None if ", "lost|endless"),
    "a suspension taken for a hang": ("core/hangs", "since=watchdog.since + away, ", "", "false alarm"),
    "a slow step taken for a hang": ("core/hangs", "Work.STEP: 600.0", "Work.STEP: 20.0", "false alarm"),
    "a record that is not written": (
        "core/state",
        "        self.do(record)\n",
        "        self.do(record) if 'Stop' not in repr(record) else None\n",
        "replay",
    ),
    "a field that is not read": ("ledger/jsonl", "found.keys() & ", "found.keys() - {'maybe_grace'} & ", "replay"),
}
FAULTS_WITH_FITS = {
    "a limit excused within a submission": (
        "core/excuses",
        "c.was_edited and (c.goes_on or c.later_fits)",
        "True",
        "wrong fit",
    ),
    "a twin taken for a finished fit": ("core/excuses", "d: c.goes_on or c.resumes_itself,", "d: True,", "wrong fit"),
    "a loop's variable passed over": ("core/excuses", "not c.had_ended and c.is_first_again(d)", "True", "wrong fit"),
    "a time taken for a change": ("core/comparison", "return one.masked or next", "return next", "wasteful"),
}
FAULTS_WITH_OWN_SAVES = {
    "a stop in mid-write": ("core/own_saves", "    if own.is_writing:\n", "    if False:\n", "torn"),
    "a stop at the last moment": (
        "core/own_pace",
        "min(saved_at, latest) if saved_at and",
        "0 if False and",
        "wasteful",
    ),
}
MODELS = {"world": FAULTS, "fits": FAULTS_WITH_FITS, "own_saves": FAULTS_WITH_OWN_SAVES}
FIRST_BROKEN = f"""
from tests.simulation.{{}} import broken_by
print(next(filter(None, map(broken_by, range({SEEDS}))), "nothing was noticed"))
"""


PLANTED = [name for faults in MODELS.values() for name in faults]


def test_each_fault_has_its_place_in_the_source():
    for module, right, _, _ in (fault for faults in MODELS.values() for fault in faults.values()):
        assert (tools.CHECKOUT / f"host_agent/{module}.py").read_text().count(right) == 1, (module, right)


@pytest.mark.parametrize("name", full_except(PLANTED, *(next(iter(faults)) for faults in MODELS.values())))
def test_a_planted_fault_is_caught(tmp_path, name):
    model = next(model for model, faults in MODELS.items() if name in faults)
    module, right, wrong, promises = MODELS[model][name]
    shutil.copytree(tools.CHECKOUT / "host_agent", tmp_path / "host_agent", ignore=shutil.ignore_patterns("*.pyc"))
    path = tmp_path / f"host_agent/{module}.py"
    path.write_text(path.read_text().replace(right, wrong))
    code = FIRST_BROKEN.format(model)
    done = run(sys.executable, "-c", code, cwd=tmp_path, env={"PYTHONPATH": str(tools.CHECKOUT)})
    assert done.stdout.partition(":")[0] in promises.split("|"), done.stdout + done.stderr
