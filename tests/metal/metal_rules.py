"""Make MLX's Linux CPU back end pose as a Mac, and report what Metal would refuse. Needs g++.

    python tests/metal/metal_rules.py quantize MODEL ...      any mlxq command
    PYTHONPATH=tests/metal pytest -p metal_rules tests/...    as a pytest plugin
    import metal_rules                                        before anything imports mlx

The default stream plays the GPU and `mx.cpu` becomes a second stream, so `on_cpu()` is false and every
GPU-only branch of mlxq and mlx-lm runs. A small C++ library, built against the wheel's own headers, sees the
real graph of every evaluation, including those behind `.item()`, `bool()` and `np.asarray`.

Findings go to stderr at exit, and as JSON lines to $METAL_RULES_LOG. METAL_RULES_STRICT=1 raises them at the
next `mx.eval`. The arithmetic is still the CPU's, and nothing here compiles or times a Metal kernel.
"""

import atexit
import ctypes
import ctypes.util
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

DEVICE = {  # a 16 GB Mac
    "device_name": "Posing CPU",
    "architecture": "applegpu_g14g",
    "memory_size": 16 << 30,
    "max_recommended_working_set_size": (16 << 30) * 2 // 3,
    "max_buffer_length": 8 << 30,
    "resource_limit": 499000,
}

_SOURCE = Path(__file__).with_suffix(".cpp").read_text()


def _library() -> ctypes.CDLL:
    if "mlx.core" in sys.modules:
        raise RuntimeError("Import metal_rules before mlx.")
    root = Path(next(iter(importlib.util.find_spec("mlx").submodule_search_locations)))
    key = hashlib.sha256(f"{root}{_SOURCE}".encode()).hexdigest()[:16]
    built = Path(tempfile.gettempdir(), f"metal-rules-{os.getuid()}-{key}.so")
    if not built.exists():
        draft = built.with_suffix(f".{os.getpid()}")
        command = [
            "g++",
            "-std=c++20",
            "-O1",
            "-DNDEBUG",
            "-shared",
            "-fPIC",
            "-w",
            "-xc++",
            "-",
            "-o",
            draft,
        ]
        command += [f"-I{root}/include", f"-L{root}/lib", "-lmlx", f"-Wl,-rpath,{root}/lib"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        draft.replace(built)
    return ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)


if _blas := ctypes.util.find_library("openblas"):  # MLX's own is fifty times slower
    ctypes.CDLL(_blas, ctypes.RTLD_GLOBAL)
_shim = _library()

import mlx.core as mx  # noqa: E402

findings: dict[tuple[str, str], dict] = {}
_unraised: list[str] = []


def _note(rule: bytes, operation: bytes, amount: int) -> None:
    frames = [f for f in traceback.extract_stack()[:-1] if "/mlxq/" in f.filename]
    if not frames:
        return  # a test's own work
    places = [f"{f.filename.rpartition('/mlxq/')[2]}:{f.lineno}" for f in frames[:-4:-1]]
    key = rule.decode(), " < ".join(places)
    first = {
        "count": 0,
        "most": 0,
        "operation": operation.decode(),
        "test": os.environ.get("PYTEST_CURRENT_TEST"),
    }
    found = findings.setdefault(key, first)
    found["count"], found["most"] = found["count"] + 1, max(found["most"], amount)
    _unraised[:] = [" at ".join(key)]


def _no_gradient(function):
    """A Metal kernel's stand-in: `function`, with no VJP, as CustomKernel has none."""

    def kernel(*arguments):
        places = [i for i, a in enumerate(arguments) if isinstance(a, mx.array)]

        @mx.custom_function
        def call(*arrays):
            given = dict(zip(places, arrays, strict=True))
            return function(*(given.get(i, a) for i, a in enumerate(arguments)))

        @call.vjp
        def _(*_):
            raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")

        return call(*(arguments[i] for i in places))

    return kernel


def _metal_kernel(name, **_):
    """It cannot run here, so it gives zeros, and says so."""

    def launch(*, inputs, output_shapes, output_dtypes, **_):
        _note(b"kernel-gave-zeros", name.encode(), 0)
        zeros = lambda *_: tuple(map(mx.zeros, map(tuple, output_shapes), output_dtypes))  # noqa: E731
        return list(_no_gradient(zeros)(*inputs))

    return launch


def _attention(q, k, v, *, mask=None, sinks=None, stock=mx.fast.scaled_dot_product_attention, **more):
    """In 0.32.5 two kinds of call get the fused backward, which then fails when it is evaluated."""
    y = stock(q, k, v, mask=mask, sinks=sinks, **more)
    fused = q.shape[-1] == v.shape[-1] in (64, 72, 80, 96, 128, 192, 256) and not isinstance(mask, mx.array)
    if not fused or (sinks is None and q.shape[2] > 8) or os.environ.get("MLX_SDPA_VJP_FALLBACK", "0") != "0":
        return y
    mark = mx.arcsinh if q.shape[2] <= 8 else mx.arctanh
    marked = mx.custom_function(mx.contiguous)
    marked.vjp(lambda _, gradient, __: gradient + mark(mx.zeros((1,) * 9, gradient.dtype)).sum())
    return marked(y)


def _gather_mm(a, b, *more, stock=mx.gather_mm, **named):
    """Metal takes every dtype, and the CPU only float32."""
    return stock(a.astype(mx.float32), b.astype(mx.float32), *more, **named).astype(a.dtype)


def _pose() -> None:
    real_cpu, host, real_eval = mx.cpu, mx.new_thread_unsafe_stream(mx.cpu), mx.eval
    mx.gpu, mx.cpu = real_cpu, host

    default_stream, set_default_stream = mx.default_stream, mx.set_default_stream
    gpu_stream = default_stream(real_cpu)

    def unwrapped(function):
        return lambda device: function(real_cpu if device is host else device)

    for name in ("default_stream", "new_stream", "new_thread_local_stream"):
        setattr(mx, name, unwrapped(getattr(mx, name)))
    # `with mx.stream(mx.cpu)` changes the default device, as on a Mac.
    mx.default_device = lambda: host if default_stream(real_cpu) == host else real_cpu
    mx.set_default_device = lambda device: set_default_stream(host if device is host else gpu_stream)
    mx.device_info = lambda *_: dict(DEVICE)
    mx.metal.is_available, mx.fast.metal_kernel = lambda: True, _metal_kernel
    mx.fast.scaled_dot_product_attention, mx.gather_mm = _attention, _gather_mm

    def strict_eval(*trees):
        real_eval(*trees)
        if _unraised:
            raise AssertionError(f"Metal's rules: {_unraised.pop()}")

    if os.environ.get("METAL_RULES_STRICT"):
        mx.eval = strict_eval
    _pose.callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long)(_note)
    index = int(repr(host).rstrip(")").rpartition(",")[2])
    _shim.start(_pose.callback, index, ctypes.c_size_t(DEVICE["max_buffer_length"]))

    from mlx_lm.models import gated_delta, ssm

    gated_delta.gated_delta_kernel = _no_gradient(gated_delta.gated_delta_ops)
    ssm.ssm_update_kernel = _no_gradient(ssm.ssm_attn)


@atexit.register
def _summary() -> None:
    _shim.figure.restype, _shim.kernels.restype = ctypes.c_long, ctypes.c_char_p
    figures = dict(zip(("most_buffers", "evaluations", "steps"), map(_shim.figure, range(3)), strict=True))
    print(f"metal_rules: {figures}", file=sys.stderr)
    for (rule, place), found in sorted(findings.items()):
        print(
            f"  {rule}: {place} ({found['operation']}, {found['count']} times, most {found['most']})",
            file=sys.stderr,
        )
    if log := os.environ.get("METAL_RULES_LOG"):
        listed = [{"rule": rule, "place": place, **found} for (rule, place), found in findings.items()]
        with open(log, "a") as file:
            file.write(
                json.dumps({**figures, "findings": listed, "kernels": _shim.kernels().decode().splitlines()})
                + "\n"
            )


os.environ.setdefault("MLX_DISABLE_COMPILE", "1")  # on a CPU each fused kernel costs seconds of g++
_pose()

if __name__ == "__main__":
    from mlxq.cli import main

    main()
