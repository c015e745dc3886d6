"""StableHLO out and in: export, load and explain."""
