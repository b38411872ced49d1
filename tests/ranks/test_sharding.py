"""farspan.shard against one plain process, at every ZeRO stage."""

import copy
import math
import pickle
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from plain import HIDDEN_SIZE, Blocks, assert_trains_as_plain, no_sync, noise, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import farspan
from farspan._sharding import sharding_of


def forward_backward(model, rank, step, **options):
    model(noise(rank, step).requires_grad_(), **options).backward()


@pytest.fixture
def multiple_ranks():
    if dist.get_world_size() == 1:
        pytest.skip("it needs a second rank")


@pytest.mark.parametrize("order", [[0, 2, 1], [0, 2], [0, 1, 1, 2, 0]])
def test_units_run_in_any_order_or_not_at_all_or_twice(zero, order):
    assert_trains_as_plain(Blocks(), partial(forward_backward, order=order), zero=zero, clip=1e-3)


def test_two_forwards_then_one_or_two_backwards(zero):
    def work(model, rank, step):
        losses = [model(noise(rank, step, i), [0, 1, 1, 2]) for i in range(2)]
        for loss in losses if step else [sum(losses)]:
            loss.backward()

    assert_trains_as_plain(Blocks(), work, zero=zero)


def test_a_dropped_graph_a_retained_one_and_a_gradient_of_the_input(zero):
    def work(model, rank, step):
        model(noise(0))
        values = noise(rank, step).requires_grad_()
        loss = model(values)
        (input_grad,) = torch.autograd.grad(loss, values, retain_graph=True)
        loss.backward(retain_graph=True)
        (loss + model(values + input_grad)).backward()

    assert_trains_as_plain(Blocks(), work, zero=zero)


def test_accumulation_under_no_sync(zero):
    def work(model, rank, step):
        with no_sync(model):
            forward_backward(model, rank, step + 10)
            forward_backward(model, rank, step + 20)
        forward_backward(model, rank, step)

    model = assert_trains_as_plain(Blocks(), work, zero=zero, clip=1e-3, norm_type=math.inf)
    with model.no_sync():
        forward_backward(model, 0, 0)
    with pytest.raises(ValueError, match="in the middle of a step"):
        farspan.clip_grad_norm_(model, 1)
    forward_backward(model, 0, 0)


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.ParameterList(torch.randn(shape) for shape in [(), (0,), (1,), (5, 3)])

    def forward(self, scale):
        return sum((scale * weight).sin().sum() for weight in self.all)


def test_odd_shapes_train_clip_save_and_reload(zero, folder):
    def work(model, rank, step):
        model(rank + step + 1).backward()

    model = assert_trains_as_plain(OddShapes(), work, zero=zero, clip=0.01)
    optimizer = torch.optim.NAdam(model.parameters())
    work(model, 0, 0)
    optimizer.step()
    farspan.save(folder, model, optimizer)
    reloaded = farspan.shard(OddShapes(), zero=3 - zero)
    optimizers = optimizer, torch.optim.NAdam(reloaded.parameters())
    farspan.load(folder, reloaded, optimizers[1])
    for one, its_optimizer in zip((model, reloaded), optimizers, strict=True):
        its_optimizer.zero_grad()
        work(one, 1, 1)
        its_optimizer.step()
    torch.testing.assert_close(farspan.full_state_dict(reloaded), farspan.full_state_dict(model))


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.seldom, self.never = (
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for _ in range(3)
        )

    def forward(self, hidden, rank):
        hidden = self.always(hidden)
        return (self.seldom(hidden) if rank == 0 else hidden).square().mean()


def test_a_parameter_that_one_rank_uses_and_one_that_none_does(zero):
    def sgd_with_decay(model):
        return torch.optim.SGD(model.parameters(), 0.25, weight_decay=0.1)

    def work(model, rank, step):
        model(noise(rank, step), rank).backward()

    assert_trains_as_plain(Conditional(), work, zero=zero, optimizer=sgd_with_decay)


@pytest.mark.parametrize("order", [[0, 2, 1], [0, 1, 2, 2]])
def test_ranks_that_run_different_units_raise_before_any_update(multiple_ranks, order):
    # A group is unusable after this error, so the test makes its own.
    model = farspan.shard(Blocks(), group=dist.new_group())
    shards = list(model.parameters())
    with pytest.raises(
        RuntimeError, match=r"part ways.*rank 0: \w+ of blocks\.\d.*nothing was updated"
    ):
        forward_backward(model, 0, 0, order=order if dist.get_rank() == 0 else None)
    assert all(shard.grad is None for shard in shards)


def test_different_models_are_rejected_and_rank_0_weights_are_broadcast(multiple_ranks):
    with pytest.raises(ValueError, match="the ranks differ in what they shard"):
        farspan.shard(Blocks(2 if dist.get_rank() == 0 else 3))
    torch.manual_seed(0)
    expected = dict(Blocks().state_dict())
    torch.manual_seed(dist.get_rank())
    torch.testing.assert_close(farspan.full_state_dict(farspan.shard(Blocks())), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("span", ["a unit", "part of a unit", "several units"])
def test_activation_checkpointing(zero, reentrant, span):
    checkpointed = partial(checkpoint, use_reentrant=reentrant)

    class Inner(nn.Linear):
        def forward(self, hidden):
            return checkpointed(
                lambda x: nn.functional.linear(x, self.weight, self.bias).tanh(), hidden
            )

    model = Blocks()
    calls = {
        "a unit": checkpointed,
        "several units": lambda block, hidden: checkpointed(lambda x: block(block(x)), hidden),
    }
    if span == "part of a unit":
        model.blocks = nn.ModuleList(Inner(HIDDEN_SIZE, HIDDEN_SIZE) for _ in range(3))
    options = {"call": calls[span]} if span in calls else {}
    assert_trains_as_plain(
        model, partial(forward_backward, order=[0, 1, 2, 0], **options), zero=zero
    )


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE).requires_grad_(False)
        self.down, self.up = nn.Linear(HIDDEN_SIZE, 1), nn.Linear(1, HIDDEN_SIZE)

    def forward(self, hidden):
        self.frozen.__dict__["storage"] = self.frozen.weight.untyped_storage()
        return hidden + (self.frozen(hidden) + self.up(self.down(hidden))).tanh()


@pytest.mark.parametrize("call", [nn.Module.__call__, partial(checkpoint, use_reentrant=False)])
def test_frozen_blocks_are_resharded_and_have_no_optimizer_state(multiple_ranks, call):
    class Large(Adapted):
        def __init__(self):
            super().__init__()
            self.padding = nn.Parameter(torch.zeros(1_500_000), requires_grad=False)

    model = Blocks()
    model.blocks = nn.ModuleList(Large() for _ in range(12))
    held = []

    def count(*_):
        storages = [block.frozen.__dict__.get("storage") for block in model.blocks]
        held.append(sum(storage is not None and storage.nbytes() > 0 for storage in storages))

    def watched(block, hidden):
        hidden = call(block, hidden)
        hidden.register_hook(count)
        count()
        return hidden

    assert_trains_as_plain(model, partial(forward_backward, call=watched))
    assert max(held) <= 4  # the block that runs, and those that fit in the 16 MB of prefetch
    optimizer = torch.optim.AdamW(model.parameters())
    forward_backward(model, 0, 0)
    optimizer.step()
    assert all((p in optimizer.state) == p.requires_grad for p in model.parameters())


@dataclass
class Boxed:
    values: dict


class NestedEmbedding(nn.Embedding):
    def forward(self, *, ids):
        return Boxed({"vectors": [super().forward(ids), self.weight[:3]], "ids": ids})


def test_keyword_and_integer_inputs_nested_outputs_and_edits_through_views(zero):
    class Model(Blocks):
        def __init__(self):
            super().__init__()
            self.embedding = NestedEmbedding(9, HIDDEN_SIZE)

        def forward(self, ids):
            looked_up, first = self.embedding(ids=ids).values["vectors"]
            hidden = self.blocks[0][0](looked_up + first)
            hidden[:, :2].mul_(3)
            return super().forward(hidden, [1, 2])

    def work(model, rank, step):
        model(torch.arange(3) + rank + step).backward()

    assert_trains_as_plain(Model(), work, zero=zero, units=[NestedEmbedding, nn.Linear])


def test_tied_weights_count_once(zero):
    model = Blocks()
    model.blocks[2][0].weight = model.blocks[0][0].weight
    assert_trains_as_plain(model, forward_backward, zero=zero, clip=1e-3, norm_type=3)


@pytest.mark.parametrize("samples", [8, 1])
def test_batches_that_do_not_divide_among_the_ranks(zero, samples):
    def work(model, rank, step):
        mine = noise(step, shape=(samples, HIDDEN_SIZE)).tensor_split(dist.get_world_size())[rank]
        hidden = model.head(model.blocks[1](model.blocks[0](mine)))
        (hidden.square().sum() * dist.get_world_size() / samples).backward()

    assert_trains_as_plain(Blocks(), work, zero=zero)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_at_any_point_leaves_training_bit_identical(zero, mode):
    start = Blocks()
    results = []
    for evaluates in (False, True):
        model = farspan.shard(copy.deepcopy(start), zero=zero, wire="8bit")
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        for step in range(3):
            for action in (
                partial(forward_backward, model, dist.get_rank(), step),
                optimizer.step,
                optimizer.zero_grad,
            ):
                if evaluates and (step, action) != (1, optimizer.zero_grad):
                    with mode():
                        model(noise(7))
                action()
        results.append(farspan.full_state_dict(model))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_parameter_groups_of_an_optimizer_made_before_sharding(zero):
    def adamw(model):
        named = list(model.named_parameters())
        return torch.optim.AdamW(
            [
                {"params": [p for _, p in named if p.ndim > 1], "weight_decay": 0.5},
                {"params": [p for name, p in named if name.endswith("bias")], "weight_decay": 0},
            ],
            0.01,
        )

    model = Blocks()
    early = adamw(model)
    assert_trains_as_plain(
        model,
        forward_backward,
        zero=zero,
        optimizer=lambda one: early if one is model else adamw(one),
    )


def test_autocast(zero):
    def work(model, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(noise(rank, step))
        loss.backward()

    assert_trains_as_plain(Blocks(), work, zero=zero, steps=1)


def test_a_bf16_model_has_fp32_shards_and_sums(zero):
    model = farspan.shard(Blocks().bfloat16(), zero=zero)
    values = noise(0).bfloat16()
    model(values).backward()
    first = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    with model.no_sync():
        for _ in range(31):
            model(values).backward()
    model(values).backward()
    torch.testing.assert_close([p.grad / 32 for p in model.parameters()], first, atol=0, rtol=1e-6)
    assert {p.dtype for p in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_everywhere(zero, poison):
    model = farspan.shard(Blocks(), zero=zero, wire="8bit")
    before = farspan.full_state_dict(model)
    (model(noise(0)) * (poison if dist.get_rank() == 0 else 1)).backward()
    assert not farspan.clip_grad_norm_(model, 1).isfinite()
    sgd(model).step()
    torch.testing.assert_close(farspan.full_state_dict(model), before, atol=0, rtol=0)


def test_a_loss_from_inside_a_unit_works_except_under_zero_3(multiple_ranks, zero):
    def work(model, rank, step):
        seen = []
        with model.blocks[1][1].register_forward_hook(lambda *arguments: seen.append(arguments[2])):
            model(noise(rank, step))
        seen[0].sum().backward()

    if zero < 3:
        assert_trains_as_plain(Blocks(), work, zero=zero)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            work(farspan.shard(Blocks(), group=dist.new_group()), 0, 0)


@pytest.mark.parametrize("change", [nn.Module.bfloat16, lambda model: model.requires_grad_(False)])
def test_a_model_that_is_changed_after_sharding_is_refused(zero, change):
    model = farspan.shard(Blocks(), zero=zero)
    change(model)
    with pytest.raises(ValueError, match=r"after shard\(\)"):
        forward_backward(model, 0, 0)


def test_misuse_raises_clear_errors():
    with pytest.raises(ValueError, match="zero is 4"):
        farspan.shard(Blocks(), zero=4)
    with pytest.raises(ValueError, match="'fp4' is not a wire"):
        farspan.shard(Blocks(), wire="fp4")
    with pytest.raises(ValueError, match="is Double"):
        farspan.shard(Blocks().double())
    with pytest.raises(ValueError, match="Conv1d, which is not in the model"):
        farspan.shard(Blocks(), units=[nn.Conv1d])
    with pytest.raises(ValueError, match="sharded already"):
        farspan.shard(farspan.shard(Blocks()))
    with pytest.raises(TypeError, match="full_state_dict"):
        copy.deepcopy(farspan.shard(Blocks()))
    with pytest.raises(TypeError, match="full_state_dict"):
        pickle.dumps(farspan.shard(Blocks()))


def test_a_call_that_outlives_its_graph_is_not_taken_for_a_later_one():
    """torch.compile keeps the hooks' frames until the garbage collector runs, on one rank first."""
    model, kept = Blocks(), []

    def work(one, rank, step):
        if one is model and rank == step == 0:
            calls = sharding_of(model)._calls
            for block in model.blocks:
                block.register_forward_pre_hook(lambda *_: kept.append(calls[-1]))
        forward_backward(one, rank, step)

    assert_trains_as_plain(model, work, steps=10)
    assert len(kept) == (30 if dist.get_rank() == 0 else 0)


def test_clipping_with_pytorch_warns_where_its_norm_is_wrong(zero):
    model = farspan.shard(Blocks(), zero)
    forward_backward(model, dist.get_rank(), 0)
    assert all(type(copy.deepcopy(p.grad)) is torch.Tensor for p in model.parameters())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        norm = farspan.clip_grad_norm_(model, 100)
        sgd(model).step()
        assert not warned
        local_norm = nn.utils.clip_grad_norm_(model.parameters(), 100)
    if zero == 0 or dist.get_world_size() == 1:
        assert not warned
        torch.testing.assert_close(local_norm, norm)
    else:
        assert "call farspan.clip_grad_norm_" in str(warned[0].message)


def test_a_move_to_the_same_device_changes_nothing(zero):
    def work(model, rank, step):
        forward_backward(model.to("cpu:0"), rank, step)

    assert_trains_as_plain(Blocks(), work, zero=zero)
