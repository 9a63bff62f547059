"""Programs that the Makefile runs on top of the harness: the demo, the soak, and a server for Rust tests."""
