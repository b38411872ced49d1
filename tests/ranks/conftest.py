import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    # As torchrun sets them. The trainers look for these.
    os.environ.update(
        LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], GROUP_RANK="0"
    )
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _same_seed():
    torch.manual_seed(0)


@pytest.fixture(params=[0, 1, 2, 3])
def zero(request):
    return request.param


@pytest.fixture
def folder(request):
    """A folder that is the same on every rank."""
    return Path(os.environ["SHARED_FOLDER"], request.node.name)
