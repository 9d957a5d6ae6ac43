"""Triton's interpreter is switched on before any test imports a kernel."""

from tests.kernels import cpu_triton  # noqa: F401
