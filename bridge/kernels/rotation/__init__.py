"""Rotary embeddings in f32: each element of a row's first half turns with one of its second.

XLA's kernels for them are the slowest to compile of all that a decoder's layer leaves it.
"""
