"""Tells scikit-build-core what a wheel's metadata owes to the machine that builds it.

pip hides the output of a build that succeeds, but it prints the version that it has installed. So
the version's label says which PyTorch the wheel is for, and whether it lacks the CUDA kernels.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any


def _nvcc_works() -> bool:
    """Looks where CMake does."""
    path = os.pathsep.join([os.environ["PATH"], f"{os.environ.get('CUDA_PATH', '')}/bin"])
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"), path=path)
    if nvcc is None:
        return False
    # This also fails if nvcc rejects the host's compiler.
    trial = subprocess.run([nvcc, "-E", "-x", "cu", os.devnull], capture_output=True, check=False)
    return trial.returncode == 0


def dynamic_metadata(_settings: object, _project: object) -> dict[str, Any]:
    (version,) = re.findall(r"project\(farspan VERSION (\S+)", Path("CMakeLists.txt").read_text())
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:  # as when requirements.txt is compiled
        return {"version": version, "dependencies": []}
    minor = ".".join(torch.version.split(".")[:2])
    is_for_cuda = Path(str(torch.locate_file("torch/lib/libc10_cuda.so"))).exists()
    lack = ".no.nvcc.so.no.cuda.kernels" if is_for_cuda and not _nvcc_works() else ""
    return {"version": f"{version}+torch{minor}{lack}", "dependencies": [f"torch=={minor}.*"]}
