"""A fit that begins, held against one that the run knows: how they differ, and what has happened in between."""

from __future__ import annotations

import functools
from collections.abc import Collection

from bridge_client._protocol import fingerprints
from bridge_client._protocol.fingerprints import OF_A_DATA_MODULE, OF_THE_JOB, START, exact, file_form
from host_agent.core import differences, records
from host_agent.core.differences import FIRM, Difference, Part, Role
from host_agent.core.excuses import EXCUSES
from host_agent.core.records import Fit
from host_agent.core.run import Run


class Comparison:
    """A fit that begins, held against a `known` one. `taken` are the stages that this launch has given out."""

    def __init__(self, run: Run, taken: Collection[str], known: Fit, fit: Fit, in_format_2: Fit | None) -> None:
        self.known, self.stage, self._run, self._taken = known, run.stage(known.stage), run, taken
        # As they are compared.
        self._then, self._now = known, fit
        if not known.command:
            self._then, self._now = differences.of_format_2(known), differences.of_format_2(in_format_2 or fit)
        self._hints = fit.hints
        self.start: str | None = fit.marks.get(START)
        launches = run.attempts[max(self.stage.fit_in - 1, 0) :]
        jobs = [(one, following) for one, following in zip(launches, launches[1:]) if one.start is not following.start]
        # With `sbatch`, as opposed to `bridge-agent resume`, which repeats the submission.
        self.was_submitted = any(following.job not in (one.job, one.follow_up) for one, following in jobs)
        self.was_taken_up = self.was_submitted or any(one.end and one.end.final for one, _ in jobs)
        self._has_another_script = len({one.start.script for one in launches if one.start}) > 1
        self.had_ended: bool = _has_ended(run, known.stage)
        self.run_had_finished = run.finished_since(known.stage)
        self.differences = differences.between(self._then, self._now)

    @functools.cached_property
    def excuses(self) -> dict[Difference, str]:
        """For each difference the first reason that holds, or nothing."""
        return {one: self._excuse(one) for one in (*self.differences, *self._of_a_new_experiment())}

    @property
    def unexplained(self) -> list[Difference]:
        return [one for one, reason in self.excuses.items() if not reason]

    @functools.cached_property
    def telling(self) -> list[Difference]:
        """The differences by which it could be a twin of that fit."""
        own = (one for one in self.differences if one.part not in FIRM and one.part is not Part.SIZE)
        return [
            one
            for one in own
            if not (one.masked or self.drifts(one)) and one.role in (Role.NONE, Role.LABEL, Role.FOLDER)
        ]

    @functools.cached_property
    def distance(self) -> tuple[int, int]:
        """Of several twins, the closest is meant. Its place and its data count before any number of variables."""
        is_weak = (one.part is Part.VARIABLE or (one.part is Part.LOOP and self.excuses[one]) for one in self.telling)
        return sum(not one for one in is_weak), len(self.telling)

    # What the rows ask

    @functools.cached_property
    def same_command(self) -> bool:
        return all(self._excuse(one) for one in self.differences if one.part is Part.COMMAND)

    @functools.cached_property
    def was_edited(self) -> bool:
        """Whether the user may have changed the command. If not, another command is a later line of the script."""
        return self.was_submitted and (self._has_another_script or self.run_had_finished or not self.may_be_skipped)

    @functools.cached_property
    def goes_on(self) -> bool:
        """Whether it has more to train."""
        if not self.had_ended:
            return True
        has_risen = any(one.role is Role.LIMIT and one.has_risen for one in self.differences)
        ran_out_of_time = self.stage.newest is not None and self.stage.newest.stopped_early and self._has_a_timer
        return (self.was_edited and has_risen) or (self.run_had_finished and ran_out_of_time)

    @functools.cached_property
    def later_fits(self) -> list[Fit]:
        """Those that came after it, were cut off, and have not come back yet. So the script cannot be past it."""
        for launch in reversed(self._run.attempts[:-1]):
            stages = [*launch.fits]
            cut_off = [
                name for name in stages if not _has_ended(self._run, name) and (launch.failures or self._is_open(name))
            ]
            if cut_off or launch.checkpoint:
                after = stages[stages.index(self.known.stage) + 1 :] if self.known.stage in stages else []
                return [launch.fits[name] for name in cut_off if name in after and name not in self._taken]
        return []

    @property
    def may_be_skipped(self) -> bool:
        return self.had_ended and not self.later_fits

    @functools.cached_property
    def resumes_itself(self) -> bool:
        """Whether the script tells the trainer to go on from a checkpoint of this very fit."""
        # A word such as "last" would do for any twin.
        if self.wrote(self.start) or (self._hints.get("resumes") and not self.had_ended):
            return True
        # The ledger lacks those that the script has saved in its own way.
        last = self._run.attempts[-2] if self._run.attempts[1:] else self._run.last
        until = self.stage.newest if self.had_ended else last.end or last.decision or self._run.last.start
        began, written = self.stage.began_at, float(self._hints.get("written", "nan"))
        return bool(began and until and records.seconds(began) <= written <= records.seconds(until.time))

    @property
    def has_a_call_to_resume(self) -> bool:
        """Whether the script may have a second call for that: it gives a checkpoint, or a word such as "last", anew."""
        has_a_word = "resumes" in self._hints
        return "resumes" not in self.known.hints if has_a_word else self.resumes_itself

    @property
    def job_was_resized(self) -> bool:
        """A script may also try several numbers of ranks in one job, and skip those that it has finished."""
        names = {one.name for one in self.differences if one.part is Part.SIZE}
        is_needed = bool(self.later_fits) or not self._run.is_finished(self.known.stage)
        return bool(names & {f"{OF_THE_JOB}nodes", f"{OF_THE_JOB}GPUs"}) or ("world_size" in names and is_needed)

    def is_the_jobs(self, one: Difference) -> bool:
        """Whether the job's own id or size has changed in the same way."""
        return any(other.name.startswith(OF_THE_JOB) and other.change == one.change for other in self.differences)

    @property
    def source_was_edited(self) -> bool:
        return self._then.hints.get("sources") != self._hints.get("sources")

    @functools.cached_property
    def may_have_other_data(self) -> bool:
        """With two sets changed, the split is drawn anew: it would validate on what it has trained on."""
        names = [one.name for one in self.differences if one.part is Part.DATA and one.name.startswith("the ")]
        of_a_module = sum(name.startswith(OF_A_DATA_MODULE) for name in names)
        twins = (one for one in self._run.fits.values() if one is not self.known and one.kin == self.known.kin)
        return max(of_a_module, len(names) - of_a_module) < 2 and not any(twins)

    def wrote(self, value: str | None) -> records.Checkpoint | None:
        """The checkpoint of this fit that the value is the path of."""
        forms = fingerprints.forms(value or "")
        known = {**self.stage.abandoned, **self.stage.checkpoints} if forms else {}
        # Hugging Face's trainer is given the folder inside one of ours.
        paths = ((one, path) for one in known.values() for path in (one.path, f"{one.path}/checkpoint-{one.step}"))
        return next((one for one, path in paths if file_form(path) in forms), None)

    def drifts(self, one: Difference) -> bool:
        """Whether it is known to change by itself. So does a flag, as that a file is there or the attempt the first."""
        is_a_flag = one.name.startswith(fingerprints.FLAG) and not self.run_had_finished
        return one.part is Part.VARIABLE and (one.name in self._run.drifting or is_a_flag)

    def comes_before_later_fits(self, one: Difference) -> bool:
        """Whether they show that this is the finished fit again, whatever the variable says."""
        then, now = one.change
        # A number that differs in a new submission is an edit. A text is more often an id.
        if not self.later_fits or (self.was_submitted and not one.is_text):
            return False
        # The variable must not be what tells them from this one.
        values = ((exact(later.variables.get(one.name, then)), later) for later in self.later_fits)
        return all(value == then or (value != now and later.loops != self.known.loops) for value, later in values)

    def is_first_again(self, one: Difference) -> bool:
        """A script that leaves out what it has finished counts the rest from the beginning."""
        first = next((fit.loops[one.name] for fit in self._run.fits.values() if one.name in fit.loops), None)
        return one.change[1] in ("0", "1") and first == one.now and not one.has_risen

    def _is_open(self, name: str) -> bool:
        """Not where the loop has raised and the script has gone on, as from a trial that is pruned."""
        return bool(self._run.stage(name).cut_off_in or not self._run.stage(name).begun_in)

    @property
    def _has_a_timer(self) -> bool:
        return "max_time" in self._now.sizes or not self.known.command

    def _excuse(self, one: Difference) -> str:
        rows = (row for row in EXCUSES if one.part in row.parts and one.role in row.roles)
        return one.masked or next((row.reason for row in rows if row.holds(self, one)), "")

    def _of_a_new_experiment(self) -> list[Difference]:
        """These count only where a finished run is asked for again. Until then, an edit is meant for what is left."""
        if not self.run_had_finished or self.goes_on or self.resumes_itself or not self.known.command:
            return []
        # Without a seed, and without the random start, the first weights are always others.
        names = {
            "code": "the code that trains it",
            **({"weights": "its first weights"} if "repeats" in self._hints else {}),
        }
        hidden = fingerprints.HIDDEN
        return [
            Difference(Part.SETTING, name, hidden, hidden)
            for hint, name in names.items()
            if self.known.hints.get(hint) != self._hints.get(hint)
        ]


def _has_ended(run: Run, stage: str) -> bool:
    return run.is_finished(stage) or run.stage(stage).ran_to_its_end
