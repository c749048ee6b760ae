"""Settings of the process that suit a long life of short-lived arrays."""

from __future__ import annotations

import ctypes
import gc
import platform
import sys

import threadpoolctl

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    gc.freeze()  # or every full collection would walk all the modules
    gc.set_threshold(20_000)
    sys.setswitchinterval(0.001)  # heavy work in a thread hands back to the event loop sooner
    threadpoolctl.threadpool_limits(1)  # the matrices are small, and BLAS's idle threads spin
    if platform.libc_ver()[0] == "glibc":
        # By default each batch's memory goes back to the kernel, and faults in again for the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
