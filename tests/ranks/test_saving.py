"""farspan.save and farspan.load, on 4 ranks."""

import pytest
import torch
import torch.distributed as dist
from plain import HIDDEN_SIZE, Blocks, noise
from torch import nn

import farspan
from files import flip


def start(**options):
    model = Blocks()
    model.blocks.append(nn.BatchNorm1d(HIDDEN_SIZE))
    model.blocks[0].requires_grad_(False)
    model = farspan.shard(model, **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def take_step(model, optimizer, step):
    """Every rank has the same samples, so the number of ranks changes nothing."""
    model(noise(step)).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("ranks", "zero_stage"), [(1, 3), (3, 3), (2, 1), (4, 0)])
def test_a_checkpoint_resumes_on_any_number_of_ranks(ranks, zero_stage, folder):
    model, optimizer = start()
    for step in range(2):
        take_step(model, optimizer, step)
        optimizer.param_groups[0]["lr"] /= 2
        farspan.save(folder, model, optimizer)
    take_step(model, optimizer, 2)
    expected = farspan.full_state_dict(model)

    group = dist.new_group(list(range(ranks)))
    if dist.get_rank() < ranks:
        model, optimizer = start(zero=zero_stage, group=group)
        farspan.load(folder, model, optimizer)
        take_step(model, optimizer, 2)
        torch.testing.assert_close(farspan.full_state_dict(model), expected)


def test_a_damaged_or_foreign_checkpoint_is_rejected_and_changes_nothing(folder):
    farspan.save(folder, *start())
    with pytest.raises(ValueError, match="no part of this model"):
        farspan.load(folder, farspan.shard(Blocks()))
    model, _ = start()
    before = farspan.full_state_dict(model)
    with pytest.raises(ValueError, match="holds no saved model"):
        farspan.load(folder / "absent", model)
    if dist.get_rank() == 0:
        flip(next(folder.rglob("rank-0.safetensors")), -1)
    dist.barrier()
    with pytest.raises(ValueError, match=r"rank-0\.safetensors is damaged"):
        farspan.load(folder, model)
    torch.testing.assert_close(farspan.full_state_dict(model), before, atol=0, rtol=0)


def test_state_dict_of_a_sharded_model_raises():
    model, _ = start()
    with pytest.raises(RuntimeError, match="only shards"):
        model.state_dict()
    assert bool(farspan.full_state_dict(model, keep=dist.get_rank() == 0)) == (dist.get_rank() == 0)
    with pytest.raises(RuntimeError, match="only shards"):
        model.head.state_dict()


def test_a_part_has_a_full_state_dict_but_no_checkpoint(folder):
    model, _ = start()
    part, whole = farspan.full_state_dict(model.blocks), farspan.full_state_dict(model)
    assert len(part) == len(whole) - 2
    assert all(values.equal(whole[f"blocks.{name}"]) for name, values in part.items())
    with pytest.raises(ValueError, match="only a part of the model"):
        farspan.save(folder, model.blocks)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_whole_weights(zero, assign):
    model, plain = farspan.shard(Blocks(), zero), Blocks()
    model(noise(0))
    model.load_state_dict(plain.state_dict(), assign=assign)
    torch.testing.assert_close(model(noise(0)), plain(noise(0)))


def test_extra_state_comes_back(folder):
    model, optimizer = start()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    take_step(model, optimizer, 0)
    scheduler.step()
    extra = {"step": 1, "scheduler": scheduler.state_dict()}
    farspan.save(folder, model, optimizer, extra=extra | {"rank": dist.get_rank()})
    assert farspan.load(folder, *start()) == extra | {"rank": 0}
    farspan.save(folder, model)
    assert farspan.load(folder, model) == {}


def test_extra_state_that_could_not_be_loaded_is_refused_on_every_rank(folder):
    model, optimizer = start()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match=r"rank 1: extra\['scheduler'\].*pass its state_dict"):
        farspan.save(folder, model, extra={"scheduler": scheduler} if dist.get_rank() == 1 else {})
    assert not folder.exists()


class Quantized(torch.Tensor):
    """As the state of torchao's AdamW8bit: it has a shape and a dtype, but no storage."""

    @staticmethod
    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_quantized_optimizer_state_is_refused_on_every_rank(folder):
    model, optimizer = start()
    take_step(model, optimizer, 0)
    if dist.get_rank() == 2:  # torchao quantizes only the shards that are large enough
        optimizer.state[model.head.weight]["exp_avg"] = Quantized(model.head.weight.shape)
    with pytest.raises(ValueError, match="rank 2: the optimizer's exp_avg is quantized"):
        farspan.save(folder, model, optimizer)
