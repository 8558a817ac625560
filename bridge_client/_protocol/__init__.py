"""All that the agent and the client share. Besides `v1`, the agent imports no other folder of the client."""
