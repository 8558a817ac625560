"""The kinds of work that a heartbeat tells apart."""

import enum


class Work(enum.IntEnum):
    """What a loop is busy with. Each kind may take its own time before it counts as a hang."""

    STARTING = 0
    STEP = 1
    EVALUATION = 2
    SAVE = 3
    BETWEEN_EPOCHS = 4
    # Whatever a plain loop does between two calls.
    LOOP = 5
    # It has its result, and only has not been closed.
    DONE = 6


# What comes again and again, so that a standstill in it is soon known to be unusual.
REGULAR = frozenset({Work.STEP, Work.EVALUATION, Work.LOOP})
