"""What runs as each Python of a job starts. It imports nothing else of ours."""
