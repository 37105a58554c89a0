"""What is cached, what has to run and why, and the state of each step during a launch."""
