"""XLA's forms of a program: reads StableHLO, whoever wrote it, and rewrites scheduled HLO."""
