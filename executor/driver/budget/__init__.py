"""What a launch is quoted at, and what it has spent."""
