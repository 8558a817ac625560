"""Which of a frame's variables its code may still read before it sets them anew: a compiler's live variables.

A step's batch and outputs are large, often cannot be copied, and are made again by the next step. This tells them from
a counter that runs on.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FrameType

_SCOPES = ("FAST", "NAME", "GLOBAL", "DEREF", "CLOSURE", "CLASSDEREF")
# With the last, a `with` block is taken not to swallow an exception. All that one sets would count as live.
_NEVER_TO_THE_NEXT = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_ABSOLUTE", "JUMP_FORWARD"),
    "WITH_EXCEPT_START",
)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# These run where they are written.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def live(frame: FrameType) -> frozenset[str]:
    """Once the instruction under way is over."""
    return _live_after(frame.f_code, frame.f_lasti)


def is_leaving_a_loop(frame: FrameType) -> bool:
    """As its iterator is dropped: by `break`, `return` or the end of a `zip`, and not by an exception."""
    return _doing(frame) in ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")


def is_entering_a_loop(frame: FrameType) -> bool:
    return _doing(frame) in ("GET_ITER", "GET_YIELD_FROM_ITER")


@functools.lru_cache(maxsize=256)
def assigned(code: CodeType) -> frozenset[str]:
    return frozenset(name for one in _instructions(code) for name in _uses(one)[1])


def _doing(frame: FrameType) -> str:
    return _instructions(frame.f_code)[_index(frame.f_code, frame.f_lasti)].opname


@functools.lru_cache(maxsize=256)
def _live_after(code: CodeType, offset: int) -> frozenset[str]:
    found, before = _of_inner_functions(code) | {*code.co_freevars}, _live_before(code)
    return frozenset(found.union(*(before[at] for at in _successors(code)[_index(code, offset)])))


@functools.lru_cache(maxsize=64)
def _live_before(code: CodeType) -> list[frozenset[str]]:
    successors, uses = _successors(code), list(map(_uses, _instructions(code)))
    before, has_changed = [frozenset[str]()] * len(uses), True
    while has_changed:
        has_changed = False
        for at, (read, set_) in reversed(list(enumerate(uses))):
            now = frozenset[str]().union(*(before[one] for one in successors[at])) - set_ | read
            has_changed, before[at] = has_changed or now != before[at], now
    return before


@functools.lru_cache(maxsize=64)
def _successors(code: CodeType) -> list[list[int]]:
    instructions = _instructions(code)
    places = {one.offset: at for at, one in enumerate(instructions)}
    # Before Python 3.11, a jump leads to each handler.
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    found = []
    for at, one in enumerate(instructions):
        targets = [handler.target for handler in handlers if handler.start <= one.offset < handler.end]
        targets += [one.argval] * (one.opcode in _JUMPS)
        goes_on = not (one.opname in _NEVER_TO_THE_NEXT or one.opname.startswith("JUMP_BACKWARD"))
        found.append([places[target] for target in targets] + [at + 1] * (goes_on and at + 1 < len(instructions)))
    return found


def _uses(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    """The names that it reads, and those that it sets. From Python 3.13, one instruction may do two such things."""
    read, set_ = set[str](), set[str]()
    if isinstance(inner := instruction.argval, CodeType):
        return ({*_from_outside(inner)} if inner.co_name in _COMPREHENSIONS else read), set_
    words = instruction.opname.split("_")
    if {*words} & {*_SCOPES} and "CLEAR" not in words:
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        for verb, name in zip(verbs, inner if isinstance(inner, tuple) else [inner]):
            if verb == "STORE":
                set_.add(name)
            elif name not in set_:
                read.add(name)
    return read, set_


def _of_inner_functions(code: CodeType) -> set[str]:
    """What they read of this scope, which they may do at any time."""
    found: set[str] = set()
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        found.update(_of_inner_functions(inner) if inner.co_name in _COMPREHENSIONS else _from_outside(inner))
    return found


def _from_outside(code: CodeType) -> Iterator[str]:
    yield from code.co_freevars
    for one in _instructions(code):
        if isinstance(one.argval, CodeType):
            yield from (name for name in _from_outside(one.argval) if name not in code.co_cellvars)
        elif one.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield one.argval


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(maxsize=256)
def _index(code: CodeType, offset: int) -> int:
    """The offset may lie in the cache behind an instruction."""
    return max(at for at, one in enumerate(_instructions(code)) if one.offset <= offset)
