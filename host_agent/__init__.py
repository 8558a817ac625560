"""The agent that runs on the host. Private: its interface is the `bridge-agent` command."""
