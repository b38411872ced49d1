// A GPU is fast only if the host launches little and seldom waits.
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <numeric>

#include "device/test_gpu.h"
#include "engine/training.h"
#include "frontends/module/communicator.h"
#include "train/trainer.h"

namespace farspan::test_gpu {
namespace {

using Counts = std::map<std::string, int64_t>;

constexpr const char* kCollective = "a collective";
// A layer of TinyLlama-1.1B, which has 22. The vocabulary is smaller, but still fills two buckets.
constexpr const char* kRealLayer =
    R"("hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 4096,)";
constexpr int64_t kRealLayers = 22;

int64_t launches_in(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0},
                         [](int64_t sum, const auto& entry) { return sum + entry.second; });
}

class GpuBudget : public TrainingTest {
 protected:
  // What a rank does in one step, on average. The weights stay zero.
  Counts counts_of(int ranks, const std::string& flags, const std::string& config, int layers) {
    const Job job = job_of({.ranks = ranks,
                            .flags = flags,
                            .config = fmt::format(R"({} "num_hidden_layers": {},)", config, layers),
                            .samples = {{3, 3}, {2, 2}, {1, 1}, {2, 2}}});
    const Cluster cluster(ranks);
    cluster.use(*gpus);
    cluster.run([&](const Rank& rank) {
      const Site site(rank.context, rank.world);
      Trainer trainer(
          job, Mesh::make(rank.context, job.parallel.layout, rank.world, rank.make_group), site);
      barrier(rank.world);
      if (rank.index == 0) take_counts();
      barrier(rank.world);
      trainer.step({.learning_rate = 0.1, .samples = {0, 1, 2, 3}});
    });
    Counts counts = take_counts();
    for (auto& [operation, count] : counts) count /= ranks;
    return counts;
  }

  // What each further layer adds.
  Counts per_layer(int ranks, const std::string& flags, const std::string& config) {
    Counts counts = counts_of(ranks, flags, config, 2);
    with_one_layer_ = counts_of(ranks, flags, config, 1);
    for (const auto& [operation, count] : with_one_layer_) counts[operation] -= count;
    return counts;
  }

  Counts with_one_layer_;
};

TEST_F(GpuBudget, Zero3MakesUnder150CallsOfNcclForA1BModel) {
  for (const char* wire : {"exact", "8bit"}) {
    Counts layer = per_layer(2, fmt::format("--zero 3 --wire {}", wire), kRealLayer);
    const int64_t calls = with_one_layer_[kCollective] + (kRealLayers - 1) * layer[kCollective];
    RecordProperty(wire, calls);
    EXPECT_GT(layer[kCollective], 0) << wire;
    EXPECT_LT(calls, 150) << wire;
    EXPECT_EQ(layer[kSync], 0) << wire;
    EXPECT_EQ(layer[kEventSync], 2) << wire << ": the host's lead is limited in both directions";
  }
}

TEST_F(GpuBudget, ReplicasAndTensorGroupsMakeFewCallsForARealLayer) {
  for (const auto& [flags, most] : {std::pair{"--zero 0", 3}, {"--tp 2", 10}}) {
    Counts layer = per_layer(2, flags, kRealLayer);
    RecordProperty(flags, layer[kCollective]);
    EXPECT_LE(layer[kCollective], most) << flags;
    EXPECT_EQ(layer[kSync] + layer[kEventSync], 0) << flags;
  }
}

TEST_F(GpuBudget, AStepWaitsOnlyForTheNormTheLossAndTheUses) {
  for (const auto& [ranks, flags] : {std::pair{1, ""},
                                     {1, "--micro-batch 1 --lora-rank 2"},
                                     {4, "--zero 3 --tp 2"},
                                     {2, "--zero 2 --state 8bit"},
                                     {2, "--zero 3 --lora-rank 2 --quantize nf4"}}) {
    const std::string all = fmt::format("--dtype bf16 --optimizer adamw --clip 1 {}", flags);
    EXPECT_LE(counts_of(ranks, all, kLargeLayers, 3)[kSync], 3) << flags;
  }
}

TEST_F(GpuBudget, APipelineTimesTheGpuAndNotItsLaunches) {
  const auto waits = [&](const char* micro_batch) {
    return counts_of(2, fmt::format("--pp 2 --micro-batch {}", micro_batch), "", 2)[kEventSync];
  };
  // Each further micro-batch has three chunks, forward and backward, over the two ranks.
  EXPECT_EQ(waits("1") - waits("2"), 2 * 3);
}

TEST_F(GpuBudget, ALayerOnRaggedSamplesIsFused) {
  Counts layer = per_layer(1, "--dtype bf16 --optimizer adamw", kLargeLayers);
  EXPECT_EQ(layer["aten::_flash_attention_forward"], 1);
  EXPECT_EQ(layer["aten::_flash_attention_backward"], 1);
  EXPECT_EQ(layer["aten::addmm.dtype_out"], 4);
  EXPECT_EQ(layer["rope"], 4);
  EXPECT_EQ(layer["swiglu"] + layer["swiglu_backward"], 2);
  EXPECT_EQ(layer["aten::_fused_adamw_"], 0);
  EXPECT_EQ(with_one_layer_["aten::_fused_adamw_"], 2);
  EXPECT_EQ(layer["aten::linalg_vector_norm.out"], 0);
  EXPECT_LE(launches_in(layer), 100);
}

TEST_F(GpuBudget, TheLibraryLaunchesOnTheCallersThreadAndWaitsForNoStream) {
  for (const bool has_host_backend : {true, false}) {
    const Cluster cluster(2);
    cluster.use(*gpus);
    cluster.run([&](const Rank& rank) {
      const c10::Device device = rank.context.device();
      const Communicator communicator(
          gpus->nccl_on(device)(cluster.backend("nccl", {0, 1}, rank.index)), device,
          has_host_backend ? cluster.backend("host", {0, 1}, rank.index) : nullptr);
      std::thread::id launcher;
      communicator.worker()->submit("ask", [&] { launcher = std::this_thread::get_id(); }).wait();
      EXPECT_EQ(launcher, std::this_thread::get_id());

      const Group& all = communicator.idle();
      const Group alone(communicator.context(), rank.index);
      Parameter weight("weight", {256, 128});
      ShardedModel model(
          {{"unit", {&weight}}}, {.zero = 3},
          {communicator.context(), all, alone, all, all, alone, {}, communicator.worker()});
      barrier(rank.world);
      if (rank.index == 0) take_counts();
      barrier(rank.world);
      model.backward(
          model.run(0, {}, [&](const Tensors&) { return Tensors{weight.value().sum()}; })[0],
          /*last=*/true);
    });
    EXPECT_EQ(take_counts()[kSync] == 0, has_host_backend);
  }
}

}  // namespace
}  // namespace farspan::test_gpu
