"""The exceptions that leave the client."""

INTERRUPTED_STATUS = 75


class BridgeError(RuntimeError):
    """Something that the user must put right. The message gives the cause and the remedy."""

    # The name that a traceback shows is the one that a script can import.
    __module__ = "bridge_client"


class Unreachable(BridgeError):
    """The agent did not answer."""


class Interrupted(SystemExit):
    """Ends a workload that stopped early, with status 75.

    It is a `SystemExit` so that neither `except Exception` nor the code after the loop runs on a
    half-trained model.
    """

    def __init__(self, code: int = INTERRUPTED_STATUS) -> None:
        super().__init__(code)
