"""Cost estimates, from prices, hardware and earlier timings. They never affect a hash. See docs/cost.md."""
