"""What a run's owner does from a login node: look at it, have it save, stop it, resume it, and free its disk."""
