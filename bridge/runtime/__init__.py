"""Devices, and the tensors and executables on them."""
