"""Triton functions. They know no model: the generated kernels call them with every size as a constant."""
