"""What the ranks do together: exchanges, signals, and agreeing on a step."""
