"""The back end for NVIDIA's GPUs: recorded definitions become Triton kernels, and a step is one CUDA graph.

Planning reads `formats` and `memory`, so those two and this module import neither PyTorch nor Triton.
"""
