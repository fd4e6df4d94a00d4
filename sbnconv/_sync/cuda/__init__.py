"""The Triton backend. Only `kernels` and `launcher` import Triton."""
