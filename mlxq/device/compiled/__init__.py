"""Kernels that numba compiles for a Linux CPU. Import them only where `stand_ins()` holds."""
