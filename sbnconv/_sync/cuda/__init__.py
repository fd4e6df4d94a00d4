"""The backends for CUDA tensors: Triton kernels (`launcher`), and torch's primitives (`native`) without them.

Only `kernels`, `channel_kernels` and `launcher` import Triton.
"""
