"""Run the simulator as local processes, for tests that need no cluster.

    env = environment(state, gpu.memory.create_devices(state, node="a", count=1))
    subprocess.Popen(["vllm", "serve", "sim", "--host", "127.0.0.1"], env=env, ...)

Start it in a new session, and kill the whole process group afterwards.
"""

import os
import subprocess
import sys
from pathlib import Path

SIM_DIR = Path(__file__).resolve().parent


def environment(state: Path, devices: list[str]) -> dict[str, str]:
    """What a container with these devices would see, with `vllm`, `ray` and `sim-gpu` on PATH."""
    path = [str(SIM_DIR / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    return os.environ | {
        "PATH": os.pathsep.join(path),
        "SIM_GPU_DIR": str(state),
        "NVIDIA_VISIBLE_DEVICES": ",".join(devices),
    }


def build_library(folder: Path) -> Path:
    """Compile the stand-in NVML. A process finds it through LD_LIBRARY_PATH."""
    library = folder / "libnvidia-ml.so.1"
    source = SIM_DIR / "gpu" / "nvml.c"
    soname = f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", soname, "-o", library, source], check=True)
    return library
