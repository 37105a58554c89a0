"""What happens inside a worker: one attempt at a time, from claim to ending. Every backend runs this."""
