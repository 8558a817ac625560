"""The release, which the agent and its client share."""

VERSION = "0.1.0"
