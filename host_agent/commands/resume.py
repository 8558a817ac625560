"""`bridge-agent resume`. A job that still has its place in the queue is released, and any other is submitted again."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bridge_client._protocol import privacy
from host_agent import log
from host_agent.commands import checkpoints, tasks
from host_agent.commands.control import Show, note_the_stop
from host_agent.commands.runs import Life, Runs, RunView
from host_agent.commands.tasks import Selection, Task, names_of
from host_agent.commands.waiting import Wait
from host_agent.core import records
from host_agent.errors import REFUSED, AgentError
from host_agent.ledger import identity, logs, places
from host_agent.scheduler import Refused, SchedulerError, arrays, dependents
from host_agent.scheduler.submission import Submission

# Nodes refuse a job that starts in the second of its requeue.
_AFTER_A_REQUEUE_SECONDS = 2.0


def resume(runs: Runs, wanted: str, start: str | None, show: Show) -> None:
    """`start` names the checkpoint to go back to."""
    chosen = tasks.select(runs, wanted).require_control()
    if chosen.array and start is not None:
        raise AgentError(f"--from is for one run; name a task of the array, such as {chosen.tasks[0].name}", REFUSED)
    with _locked(chosen):
        chosen = _settled(runs, chosen)
        if not chosen.array:
            _prepare_one(chosen.tasks[0], start)
        names = {task.name for task in chosen.tasks if not (chosen.array and task.is_finished)}
        ended = [task for task in chosen.tasks if task.name in names and task.life is Life.ENDED]
        for task in chosen.tasks:
            if task.is_held and task.view:
                note_the_stop(task)
        if _bring_back(runs, ended):
            chosen = tasks.again(runs, chosen)
        held = [task for task in chosen.tasks if task.is_held]
        for task in held:
            _hand(task, task.target)
        gone = [task for task in chosen.tasks if task.name in names and task.life is Life.ENDED]
        submitted, problems = _submit(runs, chosen, gone)
        chosen = tasks.again(runs, chosen)
        _release(runs, chosen, ended, held, submitted)
    if chosen.array:
        _show_array(chosen, held, submitted, show)
        if chosen.untraced:
            problems.append(
                f"{chosen.untraced} more of its tasks never started, and Slurm has forgotten which; "
                "submit those with `sbatch --array=...`"
            )
    elif not problems:
        [task] = chosen.tasks
        if task.view:
            log.say(f"run {task.view.run.id} goes on; {task.view.newest}")
        show(f"{'submitted' if submitted else 'released'} job {task.target}")
    if problems:
        raise AgentError("; and ".join(problems), REFUSED)


@contextlib.contextmanager
def _locked(chosen: Selection) -> Iterator[None]:
    """Without locks, the second of two jobs is still turned away when it starts."""
    with contextlib.ExitStack() as stack:
        for folder in sorted({task.view.place.state_dir for task in chosen.tasks if task.view})[:1]:
            with contextlib.suppress(OSError):
                lock = stack.enter_context(open(folder / places.RESUME_LOCK, "w", opener=privacy.opener))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _settled(runs: Runs, chosen: Selection) -> Selection:
    """Once Slurm has cleaned up after those that have just ended."""
    wait = Wait(runs, tasks.again(runs, chosen))
    for chosen in wait.looks():
        if not (ending := [task for task in chosen.tasks if _is_ending(task)]):
            break
        wait.show(ending)
    return chosen


def _is_ending(task: Task) -> bool:
    is_leaving = bool(task.job and task.job.state == "COMPLETING" and (task.job.is_held or task.life is Life.RUNNING))
    return is_leaving or task.life is Life.ENDING


def _prepare_one(task: Task, start: str | None) -> None:
    view = task.view
    who = f"run {view.run.id}" if view else f"job {task.name}"
    if task.life is not Life.ENDED and not task.is_held:
        job = task.job.target if task.job else task.target
        remedy = f"`bridge-agent stop {job}` ends it first" if start else f"`bridge-agent status {job}` shows it"
        raise AgentError(f"{who} is alive, as job {job}; {remedy}", REFUSED)
    if start is not None:
        if view is None:
            raise AgentError(f"{who} has not started, so it has no checkpoint; leave out --from", REFUSED)
        # That holds also where the run must then be submitted by hand.
        key, chosen = checkpoints.chosen(view.place.state_dir, view.run, start)
        view.note(records.Rewind(records.time_of(time.time()), chosen.stage, key))
        log.say(f"stage {chosen.stage or 'main'} of {who} goes back to {chosen.path}")
    elif task.is_finished and not (view and view.run.trouble()):
        raise AgentError(f"{who} has finished; to train it for longer, raise its limit and {_by_hand([task])}", REFUSED)


def _bring_back(runs: Runs, ended: Sequence[Task]) -> bool:
    """A task whose array is alive goes back into it, under its throttle. Returns whether any may have."""
    living = {arrays.array_of(target) for target in runs.jobs if runs.live_job(target)} - {""} if ended else set()
    targets = []
    for task in ended:
        job, start = runs.jobs.get(task.target), task.view and task.view.last.start
        is_known = job and start and job.requeueable and (start.job, start.work_dir) == (job.target, job.work_dir)
        if task.view and is_known and not runs.live_job(task.target) and arrays.array_of(task.target) in living:
            logs.move_aside(task.view.last)
            targets.append(task.target)
    if runs.slurm and targets:
        # Slurm may have forgotten one just now. That one is then submitted.
        with contextlib.suppress(Refused):
            runs.slurm.bring_back_held(*targets)
    return bool(targets)


def _hand(task: Task, job: str) -> None:
    """Before it can start: this is how the job knows that the run is its own, and may go on."""
    if task.view:
        task.view.control_files.withdraw_stops()
        task.view.note(records.Successor(records.time_of(time.time()), job))


def _submit(runs: Runs, chosen: Selection, gone: Sequence[Task]) -> tuple[list[str], list[str]]:
    """Returns the new jobs, which are held, and what went wrong. Tasks that are alike become one array."""
    model = functools.cache(lambda: _model(runs, chosen, gone[0]))
    groups: dict[object, tuple[RunView, Submission, list[Task]]] = {}
    hindered, submitted = defaultdict(list), []
    for task in gone:
        view = task.view or model()
        if view is None or runs.slurm is None or (kept := view.control_files.submission()) is None or kept.problem:
            hindered[_hindrance(view)].append(task)
        else:
            groups.setdefault((view.place.state_dir, kept.likeness), (view, kept, []))[2].append(task)
    for view, kept, group in groups.values():
        try:
            submitted += _submit_alike(runs, view, kept, group)
        except Refused as error:
            hindered[str(error)] += group
        except SchedulerError as error:
            raise AgentError(
                f"cannot submit {_who(group)} again: {error}; cancel any held job that is new, and try again"
            ) from None
    has_others = any(task.life is not Life.ENDED for task in chosen.tasks)
    if len(groups) + has_others > 1 and any(kept.throttle for _, kept, _ in groups.values()):
        log.say("warning: the tasks are now in several arrays, and Slurm applies the throttle to each of them alone")
    return submitted, [
        f"cannot submit {_who(of)} again: {why}. For now, {_by_hand(of)}" for why, of in hindered.items()
    ]


def _model(runs: Runs, chosen: Selection, task: Task) -> RunView | None:
    """A sibling whose submission serves for a task that never started."""
    siblings = chosen if chosen.array else tasks.of_array(runs, arrays.array_of(task.name))
    views = filter(None, (one.view for one in siblings.tasks))
    return next((view for view in views if (kept := view.control_files.submission()) and kept.serves_other_tasks), None)


def _hindrance(view: RunView | None) -> str:
    if view is None:
        return "no agent has started there, and no unfinished task with the agent in its first line shows how"
    if (kept := view.control_files.submission()) is None:
        return "it was a rehearsal, it has finished, or its agent did not keep how it was submitted"
    return kept.problem or "there is no sbatch here"


def _submit_alike(runs: Runs, first: RunView, kept: Submission, group: Sequence[Task]) -> list[str]:
    assert runs.slurm
    indices = [arrays.index_of(task.target) for task in group if arrays.array_of(task.target)]
    jobs = kept.submit_held(runs.slurm, places.run_folder(*first.place), first.control_files.folder / "job.sh", indices)
    where = first.place.state_dir, first.last.start.cluster if first.last.start else ""
    with contextlib.ExitStack() as on_error:
        on_error.callback(runs.slurm.cancel_pending, *jobs)
        for task, job in zip(group, jobs):
            _hand(task, job)
            if task.view:
                identity.announce(*where, job, task.view.run.id)
            else:
                identity.replace(*where, task.target, job)
        on_error.pop_all()
    return jobs


def _release(runs: Runs, now: Selection, ended: Sequence[Task], held: Sequence[Task], submitted: Sequence[str]) -> None:
    """`ended` are the tasks that Slurm has counted as failed."""
    if runs.slurm is None or not (now.array or held or submitted):
        return
    alive = [task for task in now.tasks if task.life is not Life.ENDED]
    failed, ours = ({arrays.array_of(job) for task in some for job in task.jobs} for some in (ended, now.tasks))

    @functools.cache
    def unfinished(array: str) -> list[str] | None:
        whole = now if array == now.array else tasks.of_array(runs, array)
        left = [task for task in whole.tasks if not task.is_finished]
        if (dead := [task for task in left if task.life in (Life.ENDING, Life.ENDED)]) or whole.untraced != 0:
            why = f"{names_of(dead)} is not resumed" if dead else "not all of its tasks are known"
            remedy = f"`bridge-agent resume {array}`" if dead else "`scontrol update JobId=... Dependency=...`"
            log.say(f"warning: a job that waits for array {array} to succeed cannot start, since {why}; run {remedy}")
            return None
        return [task.target for task in left]

    def in_place_of(array: str, has_failed: bool) -> list[str] | None:
        return unfinished(array) if array in failed or (has_failed and array in ours) else None

    try:
        successors = {job: task.target for task in alive for job in task.jobs}
        dependents.carry_over(runs.slurm, dependents.Move(successors, in_place_of=in_place_of))
        # In place of Slurm's wait after a requeue. A job that never started keeps its own --begin.
        requeued = [task.job for task in held if task.view and task.job]
        since = time.time() - max((job.queued_at for job in requeued), default=0.0)
        time.sleep(max(0.0, _AFTER_A_REQUEUE_SECONDS - max(0.0, since)))
        runs.slurm.start_after(0, *(job.target for job in requeued))
        runs.slurm.release(*(task.target for task in held), *submitted)
    except SchedulerError as error:
        raise AgentError(f"the job stays held ({error}); give the command again, or ask who has held it") from None


def _who(some: Sequence[Task]) -> str:
    return f"run {some[0].view.run.id}" if some[0].view and not some[1:] else names_of(some)


def _by_hand(some: Sequence[Task]) -> str:
    run = some[0].view.run.id if some[0].view and not some[1:] else "RUN"
    indices = arrays.ranges(arrays.index_of(task.target) for task in some if arrays.array_of(task.target))
    if not any(task.view for task in some):
        return f"submit its script with `sbatch {f'--array={indices} ' * bool(indices)}...`"
    array = f"--array={'INDEX' if some[1:] else indices} " * bool(indices)
    return f"submit its script with `REQUEUE_BRIDGE_RUN_ID={run} sbatch {array}...`"


def _show_array(now: Selection, held: Sequence[Task], submitted: Sequence[str], show: Show) -> None:
    taken = {*submitted, *(task.target for task in held)}
    left = [task for task in now.tasks if task.target not in taken]
    groups = {
        "finished": names_of(task for task in left if task.is_finished),
        "alive already": names_of(task for task in left if task.life is not Life.ENDED),
        "released": ", ".join(arrays.folded(task.target for task in held)),
        "submitted": ", ".join(arrays.folded(submitted)),
    }
    for text, names in groups.items():
        if names:
            show(f"{text}: {names}")
