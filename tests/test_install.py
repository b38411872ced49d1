"""What users install, outside the checkout.

The wheel is built with the compiler and the flags of build/dev, so that ccache has its objects.
"""

import importlib.metadata
import os
import re
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest
import torch

from processes import PATIENCE, Process, flags, free_port, only_error, run

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/dev"
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
LONG = 6 * PATIENCE


def build(*command, **environment):
    with Process(command, environment) as process:
        return process.finish(seconds=LONG)


def new_environment(folder):
    """Its Python, which sees this environment's PyTorch but not the checkout."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    return folder / "bin/python"


def pip(python, *words, **environment):
    settings = ["--no-build-isolation", "--no-deps", "--no-cache-dir"]
    return build(
        python,
        "-m",
        "pip",
        *words,
        *settings,
        CMAKE_BUILD_PARALLEL_LEVEL=os.environ.get("JOBS", "2"),
        CXX=os.environ.get("CXX", "c++"),
        **environment,
    )


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\d\S+)", output)]


def assert_trains(python, folder):
    options = flags(
        model="tiny", data=ROOT / "examples/demo/sample.txt", out=folder, seq_len=32, lr=3e-3
    )
    command = [python.with_name("farspan"), "train", *options, "--nproc", 2, "--steps", 20]
    first, *_, last = losses_in(run(["env", f"PATH={python.parent}", *command]))  # no compiler
    assert last < first - 1
    assert str(python.parents[1]) in run([python, "-c", "import farspan; print(farspan.__file__)"])


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python = new_environment(folder / "environment")
    werror = "--config-settings=cmake.define.FARSPAN_WERROR=ON"
    build(
        ROOT / "scripts/wheel",
        folder,
        werror,
        PYTHON=sys.executable,
        CXX=os.environ.get("CXX", "c++"),
    )
    pip(python, "install", *folder.glob("*.whl"))
    return python


def test_a_wheel_trains(installed, out):
    assert_trains(installed, out)


def test_a_wheel_carries_its_libraries_and_pins_pytorch(installed):
    (packages,) = installed.parents[1].glob("lib/*/site-packages")
    (wheel,) = importlib.metadata.distributions(name="farspan", path=[str(packages)])
    assert f"torch=={TORCH_MINOR}.*" in wheel.requires
    assert "-manylinux_2_" in wheel.read_text("WHEEL")
    assert (packages / "farspan/licenses/libssl.txt").is_file()
    (extension,) = packages.glob("farspan/_core.*.so")
    places = dict(re.findall(r"(lib[\w+]+)\S* => (\S+)", run(["ldd", extension])))
    carried = {name for name, place in places.items() if place.startswith(str(packages))}
    assert {"libssl", "libcrypto", "libzstd"} <= carried
    of_pytorch = {"libtorch_cpu", "libtorch_python", "libc10"}
    of_any_linux = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++", "libz"}
    assert of_pytorch <= places.keys() - carried <= of_pytorch | of_any_linux


@pytest.mark.skipif(torch.version.cuda is None, reason="it needs a PyTorch for CUDA")
def test_pip_shows_that_a_build_finds_no_nvcc(installed):
    words = ["install", "--dry-run", "--force-reinstall", ROOT]
    expected = f"+torch{TORCH_MINOR}.no.nvcc.so.no.cuda.kernels"
    assert expected in pip(installed, *words, CUDACXX="/absent/nvcc").rpartition("Would install")[2]


def test_the_python_example_learns_and_resumes(installed, out):
    place = flags(nproc_per_node=2, master_addr="127.0.0.1", master_port=free_port())
    command = [
        installed,
        "-m",
        "torch.distributed.run",
        *place,
        ROOT / "examples/python/train.py",
        out,
    ]
    fresh, resumed = losses_in(run(command)), losses_in(run(command))
    assert max(fresh[-1], resumed[0]) < fresh[0] / 10


def test_another_pytorch_is_named(installed, tmp_path):
    (tmp_path / "torch-9.9.0.dist-info").mkdir()
    (tmp_path / "torch-9.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 9.9.0\n")
    other = {"PYTHONPATH": tmp_path}
    assert "not 9.9.0; install Farspan again" in only_error(
        run([installed.with_name("farspan"), "--version"], 1, other)
    )
    assert "not 9.9.0" in run([installed, "-c", "import farspan; farspan.shard"], 1, other)


@pytest.mark.slow
def test_a_git_url_trains(tmp_path, out):
    python = new_environment(tmp_path / "environment")
    # Also the build of a machine that has no CUDA toolkit.
    pip(python, "install", f"git+file://{ROOT}", "--config-settings=cmake.define.FARSPAN_CUDA=OFF")
    assert_trains(python, out)


@pytest.mark.skipif(
    not Path(sys.executable).with_name("farspan-mpi").exists(), reason="it needs MPI"
)
def test_the_cmake_example_learns_and_resumes(tmp_path, out):
    prefix, project = (
        tmp_path / "prefix",
        shutil.copytree(ROOT / "examples/cpp", tmp_path / "project"),
    )
    build("cmake", "--install", BUILD, "--prefix", prefix)
    build(
        "cmake", "-S", project, "-B", project / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    build("cmake", "--build", project / "build")
    command = [ROOT / "tests/mpiexec", "-n", 2, project / "build/train", out]
    fresh, resumed = losses_in(run(command)), losses_in(run(command))
    assert max(fresh[-1], resumed[0]) < fresh[0] / 10
    assert run([prefix / "bin/farspan-mpi", "--version"]).startswith("farspan ")
