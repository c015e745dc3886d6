"""Ways for frames to reach a session."""
