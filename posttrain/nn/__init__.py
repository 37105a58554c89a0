"""The model in JAX. Only running steps import this package, never code that builds a graph."""

import glob
import os
import tempfile

# Levanter's storage layer and JAX's TPU client would otherwise ask a cloud's metadata service where they are.
os.environ.setdefault("MARIN_PREFIX", tempfile.gettempdir())
if not glob.glob("/dev/accel*") and not glob.glob("/dev/vfio/[0-9]*"):
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")  # JAX would leave a quarter of a GPU unused.
_is_decided = "POSTTRAIN_NONDETERMINISTIC" in os.environ or "deterministic_ops" in os.environ.get(
    "XLA_FLAGS", ""
)
if os.path.exists("/dev/nvidiactl") and not _is_decided:
    # Without the first, a GPU adds in any order, and a resumed run would not end with the same bits.
    # It turns autotuning off, so products go to cuBLAS, which unlike XLA's own kernels is fast untuned.
    _flags = "--xla_gpu_deterministic_ops=true --xla_gpu_enable_triton_gemm=false"
    os.environ["XLA_FLAGS"] = f"{_flags} {os.environ.get('XLA_FLAGS', '')}".strip()
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
