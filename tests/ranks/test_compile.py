"""torch.compile before and after farspan.shard, on 2 ranks."""

import pytest
import torch
import torch.distributed as dist
from plain import Blocks, noise, sgd
from tiny_llama import llama
from torch._dynamo.testing import CompileCounterWithBackend

import farspan


def wrap_blocks(model, blocks, backend):
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, backend=backend)
    return model


def compile_blocks(model, blocks, backend):
    for block in blocks:
        block.compile(backend=backend)
    return model


def wrap_model(model, _blocks, backend):
    return torch.compile(model, backend=backend)


def compile_model(model, _blocks, backend):
    model.compile(backend=backend)
    return model


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled_and_sharded(model, blocks, way, when, backend, zero=3):
    if when == "before":
        return farspan.shard(way(model, blocks, backend), zero)
    return way(farspan.shard(model, zero), blocks, backend)


def assert_trains_alike(model, plain, loss_of, steps):
    ranks = dist.get_world_size()
    for step in range(steps):
        loss_of(model, dist.get_rank(), step).backward()
        (sum(loss_of(plain, rank, step) for rank in range(ranks)) / ranks).backward()
        for one in (model, plain):
            sgd(one).step()
            one.zero_grad()
    weights = {n.replace("_orig_mod.", ""): w for n, w in farspan.full_state_dict(model).items()}
    torch.testing.assert_close(weights, dict(plain.state_dict()))


def on_noise(model, rank, step):
    return model(noise(rank, step))


def four_blocks():
    torch.manual_seed(0)
    return Blocks(4)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", [wrap_blocks, compile_blocks, wrap_model, compile_model])
def test_a_compiled_llama_trains_as_one_process_and_its_layers_share_a_graph(way, when):
    def loss_of(model, rank, step):
        ids = (10 * noise(rank, step, shape=(2, 5))).long().abs() % 50
        return model(input_ids=ids, labels=ids).loss

    model, plain = (llama(num_hidden_layers=10, use_cache=False) for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    model = compiled_and_sharded(model, model.model.layers, way, when, counter)
    assert_trains_alike(model, plain, loss_of, steps=3)
    linears = [str(graph.graph).count("target=torch._C._nn.linear") for graph in counter.graphs]
    assert [count for count in linears if count > 1] == [7]


def test_compiled_blocks_keep_their_order_for_400_steps():
    model, plain = four_blocks(), four_blocks()
    model = compiled_and_sharded(model, model.blocks, wrap_blocks, "before", "aot_eager")
    assert_trains_alike(model, plain, on_noise, steps=400)


def test_every_zero_stage_takes_compiled_blocks(zero):
    model, plain = four_blocks(), four_blocks()
    model = compiled_and_sharded(model, model.blocks, compile_blocks, "after", "aot_eager", zero)
    assert_trains_alike(model, plain, on_noise, steps=3)
