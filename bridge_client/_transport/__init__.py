"""How calls reach the agent."""
