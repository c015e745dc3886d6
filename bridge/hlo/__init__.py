"""Reads StableHLO, whoever wrote it, and describes it in our terms."""
