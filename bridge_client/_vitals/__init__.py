"""What a training process shows of its health: its pace, its first error, and where it is stuck."""
