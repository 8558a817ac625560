"""The agent's exit statuses, and the error that carries one."""

# Of a crash whose own status the script has lost.
HIDDEN_FAILURE = 1
# Of a command on a login node that cannot do what was asked.
REFUSED = 1
USAGE = 2
REQUEUED = 75
UNFINISHED = 124
OWN_FAILURE = 125
CANNOT_EXECUTE = 126
NOT_FOUND = 127


class AgentError(Exception):
    """Ends the agent with one line, which gives the cause and the remedy."""

    def __init__(self, message: str, status: int = OWN_FAILURE) -> None:
        super().__init__(message)
        self.status = status


class Superfluous(AgentError):
    """Another agent has the run, which comes to no harm."""
