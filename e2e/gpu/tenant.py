"""`python -m e2e.gpu.tenant MIB`: holds memory on the first GPU until stdin closes."""

import ctypes
import sys


def main(mib: int) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            sys.exit(f"{function} failed with CUDA error {code}")

    context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(mib << 20)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemsetD8_v2", memory, 1, size)
    call("cuCtxSynchronize")
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]))
