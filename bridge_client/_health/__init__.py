"""What a training process shows of its health: its heartbeat, how it ended, and where it is stuck."""
