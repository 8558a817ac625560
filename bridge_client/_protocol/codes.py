"""How a call fails, on the socket or through the mailbox."""

import enum


class Code(enum.IntEnum):
    """Those of gRPC's that the agent gives."""

    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNAVAILABLE = 14


class CallFailed(Exception):
    def __init__(self, code: int, details: str = "") -> None:
        super().__init__(details)
        self.code = Code(code) if code in list(Code) else Code.UNAVAILABLE
