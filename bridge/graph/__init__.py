"""Programs as typed, frozen values, and the checks on them. Nothing here imports JAX."""
