"""The adapters for a loop of one's own."""
