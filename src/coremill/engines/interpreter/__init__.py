"""Run a saved program on any machine, with numpy and compiled kernels."""
