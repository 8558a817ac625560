"""The adapter for a loop of one's own."""
