"""A fast BLAS for MLX's Linux CPU back end, with nothing but pip.

The mlx-cpu wheel links the reference BLAS, which is some fifty times slower than OpenBLAS. The
scipy-openblas32 wheel holds OpenBLAS with the same calling convention, but prefixes every symbol with
`scipy_`, so the dynamic linker cannot make the match. This module makes it: it writes OpenBLAS's
address into libmlx's table of imported functions. That works whether or not mlx was imported first,
changes no file, and gives every Linux machine the same BLAS.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from pathlib import Path

from mlxq.progress import notice

_ROUTINE = "cblas_sgemm"


def _import_slot(library: str) -> int:
    """Where the library keeps the routine's address, from its load address."""
    from elftools.elf.elffile import ELFFile
    from elftools.elf.relocation import RelocationSection
    from elftools.elf.sections import SymbolTableSection

    with open(library, "rb") as file:
        elf = ELFFile(file)
        symbols, imports = elf.get_section_by_name(".dynsym"), elf.get_section_by_name(".rela.plt")
        if isinstance(symbols, SymbolTableSection) and isinstance(imports, RelocationSection):
            for entry in imports.iter_relocations():
                if symbols.get_symbol(entry["r_info_sym"]).name == _ROUTINE:
                    return entry["r_offset"]
    raise OSError(f"this build of MLX does not import {_ROUTINE}")


def _redirect() -> None:
    import mlx.core  # noqa: F401  (loads libmlx)
    import scipy_openblas32

    maps = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    mapped = next(fields for fields in maps if fields[-1].endswith("/libmlx.so"))
    slot = int(mapped[0].split("-")[0], 16) + _import_slot(mapped[-1])
    openblas = ctypes.CDLL(str(next(Path(scipy_openblas32.get_lib_dir()).glob("libscipy_openblas*.so"))))
    libc, page = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p(slot // mmap.PAGESIZE * mmap.PAGESIZE)
    if libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(os.strerror(ctypes.get_errno()))
    routine = ctypes.cast(getattr(openblas, f"scipy_{_ROUTINE}"), ctypes.c_void_p)
    ctypes.c_void_p.from_address(slot).value = routine.value


@cache
def use_openblas() -> None:
    """Route MLX's float32 products to OpenBLAS. Does nothing outside Linux."""
    if sys.platform == "linux":
        try:
            _redirect()
        except (ImportError, OSError, AttributeError, StopIteration) as error:
            notice(f"MLX keeps its own BLAS, so work on the CPU may be very slow: {error}")
