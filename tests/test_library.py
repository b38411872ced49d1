"""The Python library. Its tests are in tests/ranks, and run on every rank of a job."""

import sys
from pathlib import Path

import pytest

from processes import run, start_ranks

RANKS = Path(__file__).parent / "ranks"


def run_on_every_rank(ranks, files, folder):
    paths = [RANKS / f"test_{name}.py" for name in files]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        *paths,
    ]
    with start_ranks(
        [command] * ranks,
        SHARED_FOLDER=folder,
        HF_DATASETS_CACHE=folder / "datasets",
        OMP_NUM_THREADS=1,
        GLOO_SOCKET_IFNAME="lo",
    ) as started:
        statuses = [rank.wait() for rank in started]
        assert statuses == [0] * ranks, "\n".join(rank.output() for rank in started)


@pytest.mark.parametrize(
    ("ranks", "files"),
    [
        (4, ["sharding", "saving", "layers"]),
        (3, ["sharding", "released_save"]),
        (2, ["models", "meta", "compile"]),
        (1, ["sharding", "layers", "released_save"]),
    ],
)
def test_on_every_rank(ranks, files, tmp_path):
    run_on_every_rank(ranks, files, tmp_path)


def test_the_integrations_train_on_two_ranks_and_resume_on_three(tmp_path):
    run_on_every_rank(2, ["trainers", "lightning", "examples"], tmp_path)
    run_on_every_rank(3, ["resuming"], tmp_path)


def test_importing_patches_nothing_and_loads_no_trainer():
    script = """
import sys, torch, torch.distributed, torch.utils.checkpoint
places = [torch, torch.Tensor, torch.nn.Module, torch.distributed, torch.autograd,
          torch.optim.Optimizer, torch.utils.checkpoint, torch.nn.functional]
before = [dict(vars(place)) for place in places]
import farspan
for name in farspan.__all__:
    getattr(farspan, name)
for place, old in zip(places, before):
    assert all(vars(place)[name] is value for name, value in old.items()), place
assert not torch.nn.modules.module._global_forward_hooks
assert not {"transformers", "trl", "accelerate", "lightning"} & sys.modules.keys()
print(len(farspan.__all__))
"""
    assert run([sys.executable, "-c", script]) == "17\n"
