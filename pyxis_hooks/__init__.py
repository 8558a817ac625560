"""What the agent puts into containers: the enroot hook, and the commands that it mounts."""
