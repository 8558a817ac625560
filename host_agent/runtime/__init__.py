"""Does what the core decides, and tells it what happens."""
