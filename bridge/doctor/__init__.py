"""Small programs with known answers, for trying a platform."""
