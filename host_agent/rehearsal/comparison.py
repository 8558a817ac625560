"""`rehearse --compare`: the steps after a resume, held against the same steps without one.

Where they differ, a control says why. It trains from the start, with no save and no resume. What it repeats, the resume
should have repeated. What it does not is either the attempt's own, as a clock is, or shows that the script is not
deterministic.
"""

from __future__ import annotations

from collections.abc import Iterable

from bridge_client._protocol import traces
from host_agent import log
from host_agent.rehearsal import notes
from host_agent.rehearsal.notes import PLACE, Difference, Notes

_NAMED = 3
_SEED = "seed what does not come from the generators of Python, NumPy or PyTorch"
_KERNELS = "try Trainer(deterministic=True), or Hugging Face's full_determinism=True"
_KEEP = "keep what training changes in attributes of the model or a callback, and in its state_dict if it has one"


class Comparison:
    def __init__(self, undisturbed: Notes, resumed: Notes, steps: int) -> None:
        self._undisturbed, self._steps = undisturbed, steps
        # None where none has run.
        self.control: Notes | None = None
        self._unreadable = notes.unreadable(undisturbed, resumed)
        found = [one for one in notes.differences(undisturbed.steps, resumed.steps) if not self._is_expected(one)]
        # What the first step overwrites is scratch, which no checkpoint needs.
        lasting = {(one.rank, one.name) for one in found if one.at == 1}
        is_cut_short = any(one.part == PLACE and one.at <= 1 for one in found)
        self._found: list[Difference] = []
        self._overwritten: list[Difference] = []
        for one in found:
            counts = one.at or is_cut_short or (one.rank, one.name) in lasting
            (self._found if counts else self._overwritten).append(one)

    def control_request(self) -> traces.Request | None:
        """None where a control could tell nothing."""
        if not (self._found and self._has_steps()) or self._found[0].part == PLACE or self._began_by_resuming():
            return None
        return traces.Request(traces.CONTROL, self._steps, self._undisturbed.of_first_rank[0]["points"])

    def report(self) -> bool:
        """Whether the resume is exact."""
        if not self._has_steps():
            log.say(
                "nothing was compared: --compare needs a Lightning or Hugging Face Trainer, or a Resumable loop, "
                "that trains on after the stop"
            )
            return False
        if not self._found:
            self._say_that_it_agrees([])
            return True
        if self.control is None or not self.control.of_first_rank:
            self._say_where_it_parts(self._found)
            if self.control is not None:
                log.say("the control run did not get as far as the save, so the cause is unknown; see its output above")
            elif self._began_by_resuming():
                log.say("no control could run, since the first start had itself resumed; rehearse with a new --run-id")
            return False
        drift = notes.differences(self._undisturbed.steps, self.control.steps)
        varying = {one.name for one in drift}
        # No clock is an array, and no kernel has run between the save and the resume.
        lost = {one.name for one in self._found if not one.at and (one.is_of_an_array or one.part != traces.REST)}
        faults = [one for one in self._found if one.name in lost or one.name not in varying]
        if unrepeated := [one for one in drift if one.part != traces.REST]:
            self._say_why_it_varies(self.control, unrepeated, faults)
            return False
        if not faults:
            self._say_that_it_agrees(self._found)
            return True
        self._say_where_it_parts(faults)
        log.say(
            f"the resume is at fault: a control run without one repeats the undisturbed run; {self._remedy(faults[0])}"
        )
        return False

    def _is_expected(self, one: Difference) -> bool:
        if one.part == traces.BUFFERS and not one.at:
            # A checkpoint has those of the first rank, which DDP gives to all as each step begins.
            return self._is_the_first_ranks(one)
        return one.is_of_the_attempt

    def _is_the_first_ranks(self, one: Difference) -> bool:
        return bool(one.rank and one.found == self._undisturbed.of_first_rank[0][one.part].get(one.name))

    def _has_steps(self) -> bool:
        return any(steps[1:] for steps in self._undisturbed.steps.values())

    def _began_by_resuming(self) -> bool:
        return any(note["has_resumed"] for note in self._undisturbed.beginning.values())

    def _say_that_it_agrees(self, varying: list[Difference]) -> None:
        _, first, *_ = steps = self._undisturbed.of_first_rank
        short = f" (the fit ended before all {self._steps})" if len(steps) <= self._steps else ""
        log.say(
            f"batches, losses, weights, attributes and random state agree for {len(steps) - 1} steps after the resume, "
            f"from step {first['step']} to {steps[-1]['step']}{short}"
        )
        passed_over = {
            "differs between any two runs, as a clock does": [one.name for one in varying],
            "is not restored, but set anew by the first step": [one.name for one in self._overwritten],
            "could not be read": self._unreadable,
        }
        for reason, names in passed_over.items():
            if names:
                log.say(f"except for what {reason}: {_listed(names, 10)}")

    def _say_where_it_parts(self, found: list[Difference]) -> None:
        first = found[0]
        others = [one.name for one in found if one.at == first.at and one.name != first.name]
        also = f"; also {_listed(others)}" if others else ""
        log.say(f"the resumed run parts from the undisturbed one {self._where(first)}: {first}{also}")

    def _where(self, one: Difference) -> str:
        rank = f" on rank {one.rank}" if len(self._undisturbed.steps) > 1 else ""
        return f"at step {one.step}{rank}" + ("" if one.at else ", before it trains")

    def _say_why_it_varies(self, control: Notes, drift: list[Difference], faults: list[Difference]) -> None:
        """Kernels can explain neither what differs before the first step, nor another batch."""
        certain = [one for one in faults if not one.at or one.part == traces.BATCHES]
        self._say_where_it_parts(certain or [one for one in self._found if one.part != traces.REST] or self._found)
        if certain:
            log.say(f"the resume is at fault for that; {self._remedy(certain[0])}")
        elif doubtful := [one.name for one in self._found if not one.at]:
            log.say(f"the resume has lost these, unless they belong to the attempt as clocks do: {_listed(doubtful)}")
        else:
            log.say("right after the resume, every part was as it had been saved")
        beginnings = ({rank: [note] for rank, note in one.beginning.items()} for one in (self._undisturbed, control))
        if other := notes.differences(*beginnings):
            log.say(
                f"the script does not begin the same way twice: as a control run without a resume starts, {other[0]}; "
                f"{_SEED}, and let it load nothing that an earlier start has written"
            )
        elif (first := drift[0]).part == PLACE and first.at:
            log.say(f"the control run parts from the undisturbed one at step {first.step}: {first}")
        else:
            has_other_data = any(one.part == traces.BATCHES for one in drift)
            log.say(
                f"the script is not deterministic: a control run without a resume also differs by step {first.step}, "
                + (
                    f"and gets other batches; {_SEED}"
                    if has_other_data
                    else f"where {first}; its kernels are the likely cause: {_KERNELS}; or else {_SEED}"
                )
            )

    def _remedy(self, first: Difference) -> str:
        if first.part == traces.BATCHES:
            return "the order of the data, its split or its augmentation was not restored"
        if not first.at and self._is_the_first_ranks(first):
            return "a checkpoint holds only rank 0's, so keep it the same on all ranks, as sync_dist=True does"
        if not first.at:
            return _KEEP if first.part == traces.REST else "look for a hook that changes it as training starts"
        if self._overwritten:
            return f"it had not restored {_listed(one.name for one in self._overwritten)}: {_KEEP}"
        return f"the cause lies outside what was compared, as in a global variable: {_KEEP}"


def _listed(names: Iterable[str], most: int = _NAMED) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if distinct[most:] else "")
