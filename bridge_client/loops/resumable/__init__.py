"""The adapter under `Resumable`."""
