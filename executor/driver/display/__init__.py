"""What a launch prints: progress, summaries and drawings of the graph."""
