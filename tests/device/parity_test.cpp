// What only a GPU does gives the CPU's result.
#include "device/test_gpu.h"
#include "engine/training.h"
#include "frontends/cli/preflight.h"
#include "models/native/attention.h"
#include "parallel/tensor/vocabulary.h"

namespace farspan::test_gpu {
namespace {

class GpuParity : public TrainingTest {
 protected:
  const c10::Device device_{kType, 0};
};

TEST_F(GpuParity, OneAttentionCallTakesRaggedSamplesAndWindows) {
  for (const auto& [lengths, window] : {std::pair<std::vector<int64_t>, int64_t>{{5, 1, 18}, 0},
                                        {{5, 1, 18}, 4},
                                        {{12, 12}, 1},
                                        {{24}, 0}}) {
    const auto attention_on = [&](c10::Device device, at::ScalarType dtype) {
      const at::Tensor leaf =
          noise({24, 8, 16}, 1).to(at::kBFloat16).to(device, dtype).requires_grad_();
      const Tensors parts = leaf.split_with_sizes({4, 2, 2}, 1);
      const at::Tensor output =
          attend(parts[0], parts[1], parts[2], PackedBatch({}, lengths, {}, leaf.options()), 0,
                 {.window = window});
      output.backward(noise({24, 64}, 2).to(device, dtype));
      return Named{{"output", output.detach().cpu()}, {"gradient", leaf.grad().cpu()}};
    };
    take_counts();
    EXPECT_TRUE(agree(attention_on(device_, at::kBFloat16), attention_on(c10::kCPU, at::kDouble),
                      2 * kBf16Rounding));
    EXPECT_EQ(take_counts()["aten::_flash_attention_forward"], 1);
  }
}

TEST_F(GpuParity, AdamWOnListsTakesTheStepsOfTheCpusKernel) {
  Recipe recipe{.flags =
                    "--optimizer adamw --lr 0.01 --adam-eps 1e-3 --steps 3 --clip 0.5 "
                    "--weight-decay 0.1"};
  const Trained on_gpu = train(recipe);
  recipe.on_cpu = true;
  const Trained on_cpu = train(recipe);
  EXPECT_TRUE(same_training(on_gpu, on_cpu));
  EXPECT_TRUE(agree(on_gpu.second_moments, on_cpu.second_moments));
}

TEST_F(GpuParity, LargeLayersInBf16StayNearFp32) {
  const Trained expected = train({.config = kLargeLayers, .on_cpu = true});
  for (const auto& [ranks, flags] : {std::pair{1, ""}, {2, ""}, {4, "--zero 3 --tp 2"}}) {
    const Trained actual = train({ranks, fmt::format("--dtype bf16 {}", flags), kLargeLayers});
    EXPECT_TRUE(same_training(actual, expected, 16 * kBf16Rounding)) << flags;
  }
}

TEST_F(GpuParity, AnUnusedParameterIsNotUpdatedAndAScaledLossIsRefused) {
  for (const c10::Device device : {device_, c10::Device(c10::kCPU)}) {
    Parameter head("head", {6, 4});
    Parameter unused("unused", {6, 4});
    ShardedModel model({{"unit", {&head, &unused}}}, {}, {RankContext(device)});
    for (const Slice& slice : model.slices()) slice.master.tensor().fill_(1);
    Optimizer optimizer(model, {.weight_decay = 0.5});
    TensorParallelGroup alone;
    const auto loss = [&] {
      return model.run(0, {noise({3, 4}, 1).to(device)}, [&](const Tensors& hidden) {
        return Tensors{cross_entropy(alone, head, hidden[0], at::arange(3), 1)};
      })[0];
    };
    model.backward(loss(), /*last=*/true);
    optimizer.step({.learning_rate = 0.1});
    for (const Slice& slice : model.slices())
      EXPECT_EQ(slice.master.tensor().eq(1).all().item<bool>(), slice.piece.name == "unused")
          << device;

    model.clear_gradients();
    EXPECT_THAT([&] { model.backward(2 * loss(), /*last=*/true); },
                testing::ThrowsMessage<c10::Error>(HasSubstr("cannot be scaled")));
  }
}

TEST_F(GpuParity, MicroBatchesGrowAsFarAsMemoryAllows) {
  const Job job = job_of({.flags = "--dtype bf16", .config = kLargeLayers});
  EXPECT_EQ(widest_micro_batch(job, 80e9), 16384);
  EXPECT_THAT(widest_micro_batch(job, 200e6), testing::AnyOf(4096, 8192));
  EXPECT_EQ(widest_micro_batch(job, 1e6), 2048);
}

TEST_F(GpuParity, MicroBatchesLeaveRoomForTheAccumulatorsOfCompactState) {
  const Job single = job_of({.flags = "--dtype bf16 --state 8bit", .config = kLargeLayers});
  Job several = single;
  several.batch.size = 1 << 20;
  int narrower = 0;
  for (int megabytes = 100; megabytes < 400; ++megabytes) {
    const double bytes = megabytes * 1e6;
    narrower += widest_micro_batch(several, bytes) < widest_micro_batch(single, bytes) ? 1 : 0;
  }
  EXPECT_GT(narrower, 0);
}

}  // namespace
}  // namespace farspan::test_gpu
