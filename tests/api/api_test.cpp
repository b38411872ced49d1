#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "farspan/farspan.h"
#include "farspan/mpi.h"

// The public C++ interface, on every rank of an MPI job. Its collectives are held to what
// tests/ranks/test_layers.py asks of Gloo.
namespace farspan {
namespace {

namespace nn = torch::nn;
using State = std::map<std::string, at::Tensor>;

Group world() {
  static const Group kWorld = group_from_mpi(MPI_COMM_WORLD);
  return kWorld;
}

at::Tensor noise(at::IntArrayRef shape, int seed) {
  at::manual_seed(seed);
  return at::randn(shape).clamp(-3, 3);
}

testing::AssertionResult near(const at::Tensor& actual, const at::Tensor& expected,
                              double bound = 1e-5) {
  if (actual.sizes() == expected.sizes() && at::allclose(actual, expected, 0, bound))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << actual << " is not " << expected;
}

void expect_state(const State& actual, const nn::Module& expected) {
  EXPECT_EQ(actual.size(), expected.parameters().size());
  for (const auto& item : expected.named_parameters())
    EXPECT_TRUE(near(actual.at(item.key()), item.value())) << item.key();
}

struct Mlp : nn::Module {
  Mlp() {
    at::manual_seed(0);
    norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({6})));
    up = register_module("up", nn::Linear(6, 11));
    down = register_module("down", nn::Linear(11, 6));
  }

  at::Tensor loss(int seed) { return down(up(norm(noise({5, 6}, seed))).tanh()).square().mean(); }

  at::Tensor loss(int seed, ShardedModule& sharded) {
    return sharded.run(*this, [&] {
      const at::Tensor hidden = sharded.run(*up, [&] { return up(norm(noise({5, 6}, seed))); });
      return sharded.run(*down, [&] { return down(hidden.tanh()); }).square().mean();
    });
  }

  nn::LayerNorm norm{nullptr};
  nn::Linear up{nullptr};
  nn::Linear down{nullptr};
};

double clip_plainly(const nn::Module& module, double limit) {
  double squares = 0;
  for (const at::Tensor& weight : module.parameters())
    squares += weight.grad().square().sum().item<double>();
  for (const at::Tensor& weight : module.parameters())
    weight.grad().mul_(limit / (std::sqrt(squares) + 1e-6));
  return std::sqrt(squares);
}

TEST(Collectives, StayWithinTheWiresBoundAndAgreeOnEveryRank) {
  const Group group = world();
  for (const auto& [wire, rounding] :
       {std::pair{"exact", 1e-6}, {"bf16", 0x1p-8}, {"fp8", 0x1p-4}, {"int8", 1 / 254.0}}) {
    for (const int64_t length : {0, 1, 127, 129, 500'000}) {
      const double bound = 2 * 3 * group.size() * rounding;
      at::Tensor sum = at::zeros({length, 2});
      for (int rank = 0; rank < group.size(); ++rank) sum += noise({2, length}, rank).t();
      const at::Tensor strided = noise({2, length}, group.rank()).t();
      const at::Tensor part = reduce_scatter(group, strided, wire);
      EXPECT_TRUE(near(part, sum.tensor_split(group.size())[group.rank()], bound));
      EXPECT_TRUE(near(all_gather(group, part, wire), sum, bound));
      all_reduce(group, strided, wire);
      EXPECT_TRUE(near(strided, sum, bound));
      EXPECT_TRUE(all_gather(group, strided).equal(strided.repeat({group.size(), 1})));
    }
  }
}

TEST(Collectives, NameRanksThatGiveDifferentShapes) {
  EXPECT_THAT([] { all_reduce(world(), at::zeros({world().rank() == 0 ? 3 : 4})); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("rank 0: [3]")));
}

TEST(Collectives, LeaveTheCoreFreeWhileTheyWait) {
  const Group group = world();
  all_reduce(group, at::zeros({1}));
  if (group.rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
  const std::clock_t start = std::clock();
  all_reduce(group, at::zeros({1}));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 4);  // of processor time; spinning takes it all
}

TEST(ShardedModules, TrainAsOneProcessAtEveryLevel) {
  const Group group = world();
  for (const int zero : {0, 1, 2, 3}) {
    Mlp plain;
    const auto module = std::make_shared<Mlp>();
    ShardedModule sharded(module, group,
                          {.zero = zero, .units = {module->up.ptr(), module->down.ptr()}});
    torch::optim::SGD ours(sharded.parameters(), 1);
    torch::optim::SGD theirs(plain.parameters(), 1);
    for (int step = 0; step < 2; ++step) {
      sharded.no_sync([&] { module->loss(group.rank(), sharded).backward(); });
      module->loss(10 + group.rank(), sharded).backward();
      for (int rank = 0; rank < group.size(); ++rank)
        ((plain.loss(rank) + plain.loss(10 + rank)) / group.size()).backward();
      EXPECT_NEAR(sharded.clip_grad_norm_(0.1), clip_plainly(plain, 0.1), 1e-5);
      for (torch::optim::SGD* optimizer : {&ours, &theirs}) {
        optimizer->step();
        optimizer->zero_grad();
      }
    }
    expect_state(sharded.full_state_dict(), plain);
  }
}

TEST(ShardedModules, GoOnFromASaveOnAnotherNumberOfRanks) {
  const at::Tensor leader = all_gather(world(), at::tensor({::getpid()}));
  const auto folder = std::filesystem::temp_directory_path() /
                      ("farspan-api-" + std::to_string(leader[0].item<int>()));
  const auto train = [&](const Group& group, bool resumes) {
    const auto module = std::make_shared<Mlp>();
    ShardedModule sharded(module, group, {.units = {module->up.ptr(), module->down.ptr()}});
    torch::optim::AdamW optimizer(sharded.parameters(), resumes ? 1 : 0.01);
    if (resumes) sharded.load(folder, &optimizer);
    for (int step = resumes ? 2 : 0; step < 4; ++step) {
      module->loss(step, sharded).backward();
      optimizer.step();
      optimizer.zero_grad();
      if (step == 1) sharded.save(folder, &optimizer);
    }
    return sharded.full_state_dict();
  };
  const State unbroken = train(world(), false);
  for (const auto& [name, values] : train(Group(), true))
    EXPECT_TRUE(near(values, unbroken.at(name))) << name;
  MPI_Barrier(MPI_COMM_WORLD);
  if (world().rank() == 0) std::filesystem::remove_all(folder);
}

TEST(ParallelLinears, HaveTheGradientsAndTheNormOfWholeOnes) {
  const Group group = world();
  Mlp plain;
  nn::Module split;
  nn::LayerNorm norm = split.register_module("norm", nn::LayerNorm(nn::LayerNormOptions({6})));
  ColumnParallelLinear up = split.register_module("up", ColumnParallelLinear(group, plain.up));
  RowParallelLinear down = split.register_module("down", RowParallelLinear(group, plain.down));
  for (const at::Tensor& weight : norm->parameters()) mark_replicated(group, weight);

  const at::Tensor part = down(up(norm(scatter_sequence(group, noise({5, 6}, 1)))).tanh());
  const at::Tensor again =
      reduce_scatter_sequence(group, all_gather_sequence(group, part)) / group.size();
  gather_sequence(group, again).square().mean().backward();
  plain.loss(1).backward();
  EXPECT_NEAR(clip_grad_norm_(split, 0.1), clip_plainly(plain, 0.1), 1e-5);
  EXPECT_TRUE(near(norm->weight.grad(), plain.norm->weight.grad()));
  EXPECT_TRUE(near(all_gather(group, up->weight.grad()), plain.up->weight.grad()));
  EXPECT_TRUE(near(all_gather(group, down->weight.grad().t()).t(), plain.down->weight.grad()));
  EXPECT_TRUE(near(down->bias.grad(), plain.down->bias.grad()));
}

}  // namespace
}  // namespace farspan

int main(int count, char** words) {
  int level = 0;
  MPI_Init_thread(&count, &words, MPI_THREAD_MULTIPLE, &level);
  testing::InitGoogleMock(&count, words);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
