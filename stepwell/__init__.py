"""The `stepwell` command and the sweep driver, which join the executor to the analysis package."""
