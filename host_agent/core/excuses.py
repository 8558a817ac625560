"""Which differences leave a fit the same fit. `EXCUSES` is the whole rule: what no row covers makes it another.

Training again costs time, and loading the wrong weights costs a result. So a fit that had ended is held to more than
one that was cut off, since a script may skip the first and come straight to a twin of it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Callable, NamedTuple

from bridge_client._protocol.fingerprints import OTHER_DATA, START, forms
from host_agent.core.differences import LINES, Difference, Part, Role

if TYPE_CHECKING:
    from host_agent.core.comparison import Comparison


class Excuse(NamedTuple):
    parts: Collection[Part]
    roles: Collection[Role]
    holds: Callable[[Comparison, Difference], object]
    reason: str


_COMMAND, _VARIABLE, _ANY_ROLE = (Part.COMMAND,), (Part.VARIABLE,), tuple(Role)
_SETTINGS = (Part.SETTING, Part.SIZE, Part.DATA)
_VALUES = (*_COMMAND, *_SETTINGS, *_VARIABLE)
_SIZES = (Role.LIMIT, Role.SIZE)
_RESIZED, _GOES_ON = "the run is extended or resized", "a variable does not keep it from going on"
_OWN, _HARMLESS = "its own checkpoint", "that does not change what is trained"

# Before these rows comes `Difference.masked`: a value that differs only in a time within the attempt, the job's id,
# its node or a port, a temporary folder, or a UUID. In a row, `c` is the comparison and `d` the difference.
EXCUSES = (
    # By value
    Excuse(_VALUES, _ANY_ROLE, lambda c, d: c.wrote(d.now or d.then) and (c.goes_on or c.resumes_itself), _OWN),
    Excuse(_SETTINGS, _ANY_ROLE, lambda c, d: d.name == START and (c.resumes_itself or not d.now), _OWN),
    Excuse(_VALUES, _ANY_ROLE, lambda c, d: c.resumes_itself and d.now and d.now == c.start, _OWN),
    Excuse(_VALUES, [Role.JOB], lambda c, d: c.is_the_jobs(d), "that describes the job"),
    # By role, in the command
    Excuse(_COMMAND, [Role.RESUME], lambda c, d: not (c.had_ended or forms(d.now or "")), "that asks for a resume"),
    Excuse(_COMMAND, [Role.JOB], lambda c, d: not c.had_ended, "that describes the job"),
    Excuse(_COMMAND, _SIZES, lambda c, d: c.was_edited and (c.goes_on or c.later_fits), _RESIZED),
    Excuse(_COMMAND, [Role.SIZE], lambda c, d: c.job_was_resized, _RESIZED),
    Excuse(_COMMAND, [Role.WATCH], lambda c, d: c.was_edited, _HARMLESS),
    # By role, where the command is the same
    Excuse((*_SETTINGS, *_VARIABLE), [Role.JOB], lambda c, d: c.same_command, "that describes the job"),
    Excuse(_SETTINGS, [Role.LABEL, Role.FOLDER, Role.RESUME], lambda c, d: c.same_command, "that only names the run"),
    Excuse(_VARIABLE, [Role.LABEL], lambda c, d: c.same_command and d.is_text, "that only names the run"),
    Excuse((*_SETTINGS, *_VARIABLE), [Role.WATCH], lambda c, d: c.same_command, _HARMLESS),
    Excuse(_SETTINGS, _SIZES, lambda c, d: c.same_command and (c.goes_on or c.later_fits), _RESIZED),
    Excuse((*_SETTINGS, *_VARIABLE), [Role.SIZE], lambda c, d: c.same_command and c.job_was_resized, _RESIZED),
    Excuse(_VARIABLE, _SIZES, lambda c, d: c.same_command and c.later_fits, _RESIZED),
    # The data
    Excuse([Part.SIZE], [Role.AMOUNT], lambda c, d: True, OTHER_DATA),
    Excuse([Part.DATA], _ANY_ROLE, lambda c, d: c.goes_on and c.may_have_other_data, OTHER_DATA),
    Excuse([Part.SETTING], [Role.AMOUNT], lambda c, d: c.goes_on and c.may_have_other_data, OTHER_DATA),
    # The call. The matcher takes the closest of several fits, and none where two are as close.
    Excuse(_VARIABLE, _ANY_ROLE, lambda c, d: c.goes_on or c.resumes_itself, _GOES_ON),
    Excuse(_VARIABLE, _ANY_ROLE, lambda c, d: c.drifts(d), "that changes with each attempt"),
    Excuse(_VARIABLE, _ANY_ROLE, lambda c, d: c.comes_before_later_fits(d), "a later fit has yet to come back"),
    Excuse([Part.LOOP], _ANY_ROLE, lambda c, d: not c.had_ended and c.is_first_again(d), "the loop counts anew"),
    Excuse([Part.CALL], _ANY_ROLE, lambda c, d: d.name == LINES and c.has_a_call_to_resume, "it is resumed there"),
    Excuse([Part.CALL], _ANY_ROLE, lambda c, d: d.name == LINES and c.source_was_edited and c.goes_on, "an edit"),
)  # fmt: skip
