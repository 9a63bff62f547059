"""Real servers, the real binary and independent readers, for tests, soaks, the benchmark and the demo."""
