"""Rotary embeddings in f32: each element of a row's first half turns with one of its second.

Written out, they are a fifth of a decoder's nodes, which every later pass would have to visit.
"""
