"""Running a launch: a `session` plans it, and the driver's `loop` carries it out on a backend."""
