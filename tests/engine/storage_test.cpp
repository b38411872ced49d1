#include <deque>

#include "engine/toy.h"
#include "engine/training.h"

// Training with --state 8bit and with --quantize.
namespace farspan::storage_test {
namespace {

using Storage = TrainingTest;

struct LayoutCase {
  int ranks;
  const char* flags;
  int cloud_ranks = 0;
};

Recipe recipe_of(const LayoutCase& layout, const std::string& flags,
                 const std::string& config = "") {
  return {.ranks = layout.ranks,
          .flags = fmt::format("{} {}", layout.flags, flags),
          .config = config,
          .cloud_ranks = layout.cloud_ranks,
          .cloud_flags = flags.find("bf16") == std::string::npos ? "" : "--dtype bf16"};
}

// Over the tensors.
double worst_change(const Trained& actual, const Trained& expected) {
  double worst = 0;
  const Named changes = actual.changes();
  for (const auto& [name, change] : expected.changes()) {
    const double error = relative_error(changes.at(name), change);
    if (!(error <= worst)) worst = error;
  }
  return worst;
}

// train() also fails unless the replicas of each weight and of its second moment are bit-identical.
TEST_F(Storage, CompactStateTakesTheExactStepButForFp8InEveryLayout) {
  // Its pieces end inside blocks, and tensor-parallel ranks share its one KV head.
  const std::string config = R"("num_key_value_heads": 1, "tie_word_embeddings": true,)";
  for (const LayoutCase& layout : {LayoutCase{1, ""},
                                   {1, "--micro-batch 2"},
                                   {3, "--micro-batch 2"},
                                   {2, "--zero 1 --micro-batch 2"},
                                   {3, "--zero 2 --micro-batch 1"},
                                   {4, "--zero 3 --shard-ranks 2 --recompute"},
                                   {4, "--tp 2 --zero 3"},
                                   {4, "--pp 2 --zero 2"},
                                   {1, "--edge-layers 1,1", 2}}) {
    for (const char* dtype : {"fp32", "bf16"}) {
      const std::string flags = fmt::format("--steps 1 --dtype {}", dtype);
      const std::string layers = config + R"("num_hidden_layers": 3,)";
      const Trained exact = train(recipe_of(layout, flags, layers));
      const Trained compact = train(recipe_of(layout, flags + " --state 8bit", layers));
      EXPECT_LT(worst_change(compact, exact), wire_rounding(Wire::kFp8))
          << layout.flags << ", " << dtype;
      EXPECT_NEAR(compact.steps[0].grad_norm / exact.steps[0].grad_norm, 1, 0.01) << layout.flags;
      EXPECT_LT(compact.steps[0].state_bytes, exact.steps[0].state_bytes) << layout.flags;
    }
  }
}

// The last bit of a weight can change every rounding on a wire, so both runs are compared with one
// that has exact wires.
TEST_F(Storage, CompactStateAddsNoMoreThanFp8ToTheErrorOfAWire) {
  for (const char* wires :
       {"--zero 1 --grad-wire int4 --weight-wire int4", "--zero 3 --wire 8bit"}) {
    for (const char* dtype : {"fp32", "bf16"}) {
      const std::string flags = fmt::format("--steps 2 --dtype {}", dtype);
      const Trained exact = train({.flags = flags});
      const double of_wires = worst_change(train(recipe_of({2, wires}, flags)), exact);
      const double of_both =
          worst_change(train(recipe_of({2, wires}, flags + " --state 8bit")), exact);
      EXPECT_LT(of_both, of_wires + wire_rounding(Wire::kFp8)) << wires << ", " << dtype;
    }
  }
}

TEST_F(Storage, CompactAdamWLearnsAsExactAdamWDoes) {
  const std::string flags = "--optimizer adamw --lr 0.01 --steps 4 --clip 1 --dtype bf16";
  const std::string config = R"("num_key_value_heads": 1,)";
  const Trained exact = train({.flags = flags, .config = config});
  for (const LayoutCase& layout :
       {LayoutCase{1, ""}, {4, "--tp 2 --zero 1"}, {4, "--tp 2"}, {2, "--zero 3"}}) {
    const Trained compact = train(recipe_of(layout, flags + " --state 8bit", config));
    EXPECT_TRUE(agree(compact.column(&StepMetrics::loss), exact.column(&StepMetrics::loss), 0.005))
        << layout.flags;
  }
}

TEST_F(Storage, ShardingCompactStateChangesNoBit) {
  const auto train_at = [&](int zero) {
    return train(
        {2, fmt::format("--zero {} --state 8bit --dtype bf16 --optimizer adamw --lr 0.01", zero),
         kLargeLayers});
  };
  const Trained whole = train_at(0);
  for (const int zero : {1, 2, 3}) {
    const Trained sharded = train_at(zero);
    EXPECT_TRUE(identical(sharded.weights, whole.weights)) << zero;
    EXPECT_TRUE(identical(sharded.second_moments, whole.second_moments)) << zero;
  }
}

TEST_F(Storage, CompactStateTakesAboutSixBytesPerParameterOverTheShards) {
  for (const auto& [ranks, zero, whole_bytes] :
       {std::array{1, 0, 0}, {2, 0, 0}, {2, 1, 2}, {4, 3, 0}}) {
    const Recipe recipe{
        ranks, fmt::format("--zero {} --steps 1 --state 8bit --dtype bf16 --optimizer adamw", zero),
        kLargeLayers};
    const double shards = zero > 0 ? ranks : 1;
    EXPECT_LE(train(recipe).steps[0].state_bytes /
                  static_cast<double>(job_of(recipe).model.trained_parameters()),
              whole_bytes + (6.3 - whole_bytes) / shards)
        << "ZeRO-" << zero;
  }
}

TEST_F(Storage, CompactStateSkipsAStepThatIsNotFiniteAndNamesTheTensor) {
  for (const int ranks : {1, 2}) {
    const Trained trained = train({.ranks = ranks,
                                   .flags = "--steps 1 --zero 1 --state 8bit --dtype bf16",
                                   .poisons = {{1, ranks - 1, INFINITY}}});
    EXPECT_TRUE(trained.steps[0].skipped);
    EXPECT_THAT(trained.blames[0], HasSubstr(kPoisonedName));
    EXPECT_TRUE(identical(trained.weights, trained.first_weights));
  }
}

TEST_F(Storage, CompactStateIsSavedResumedAndExported) {
  for (const char* flags : {"--steps 1 --zero 3", "--steps 2 --tp 2"}) {
    EXPECT_THAT(
        run_to_the_end({2, fmt::format("--state 8bit --dtype bf16 --optimizer adamw {}", flags)}),
        Each(""));
  }
}

TEST_F(Storage, QuantizedWeightsGiveOneRanksResultInEveryLayout) {
  for (const char* format : {"int8", "nf4"}) {
    const std::string flags = fmt::format("--lora-rank 4 --quantize {}", format);
    for (const LayoutCase& layout :
         {LayoutCase{3, "--zero 3"}, {2, "--zero 1 --recompute"}, {4, "--pp 2 --zero 3"}})
      EXPECT_TRUE(matches_one_rank({layout.ranks, flags}, layout.flags));
    // Tensor-parallel ranks have one rank's groups of values if their parts are whole groups.
    EXPECT_TRUE(matches_one_rank({4, flags, kLargeLayers}, "--tp 2 --zero 3"));
    EXPECT_TRUE(matches_one_rank(
        {.flags = flags, .config = kLargeLayers, .cloud_ranks = 2, .cloud_flags = "--zero 3"}, ""));
  }
}

TEST_F(Storage, QuantizedWeightsStayCloseToTheOriginalsAndTravelAsTheyAreStored) {
  const auto first_step = [&](const std::string& flags) {
    return train({2, "--steps 1 --zero 3 --freeze layers.0-3 " + flags, kLargeLayers}).steps[0];
  };
  const StepMetrics plain = first_step("");
  const StepMetrics int8 = first_step("--quantize int8");
  const StepMetrics nf4 = first_step("--quantize nf4");
  EXPECT_NE(int8.loss, plain.loss);
  EXPECT_NEAR(int8.grad_norm / plain.grad_norm, 1, 0.005);
  EXPECT_NEAR(nf4.grad_norm / plain.grad_norm, 1, 0.05);
  // The layers' matrices take 4, 1.0625 and 0.5625 bytes per value, in memory and on the link.
  for (const auto bytes : {&StepMetrics::state_bytes, &StepMetrics::sent_bytes}) {
    EXPECT_NEAR(static_cast<double>(plain.*bytes - nf4.*bytes) / (plain.*bytes - int8.*bytes),
                (4 - 0.5625) / (4 - 1.0625), 0.01);
  }
}

TEST(StoragePolicies, OnlyTheRunningUnitHasDecodedWeightsOrAnFp32Gradient) {
  constexpr int64_t kWidth = 32;
  constexpr int64_t kMatrixBytes = 4 * kWidth * kWidth;
  for (const bool trainable : {true, false}) {
    std::deque<Parameter> weights;
    std::vector<Unit> units;
    for (const char* name : {"A", "B", "C"}) {
      weights.emplace_back(name, Shape{kWidth, kWidth}, trainable).quantizable = true;
      units.push_back({name, {&weights.back()}});
    }
    ShardedModel model(units,
                       {.storage = {true, StorageFormat::kNf4}, .bucket_bytes = kMatrixBytes}, {});
    int64_t most = 0;
    at::Tensor hidden = at::ones({2, kWidth}).requires_grad_();
    for (int unit = 0; unit < 3; ++unit) {
      hidden = model.run(unit, {hidden}, [&](const Tensors& inputs) {
        const at::Tensor product = inputs[0].mm(weights[unit].value());
        product.register_hook([&, unit](const at::Tensor&) {
          if (trainable) weights[unit].gradient();
          most = std::max(most, model.transient_bytes());
        });
        return Tensors{product.tanh()};
      })[0];
      EXPECT_EQ(model.transient_bytes(), 0);
    }
    model.backward(hidden.sum(), /*last=*/true);
    EXPECT_EQ(most, kMatrixBytes) << trainable;
    EXPECT_EQ(model.transient_bytes(), 0);
  }
}

TEST(StoragePolicies, MicroBatchesAreSummedInFp32) {
  for (const int zero : {0, 1, 2, 3}) {
    // Each term after the first is far below half of fp8's step, and so would be lost.
    ToyJob job{{.ranks = 2, .zero = zero},
               {{{{2, kBlockValues}}}},
               [](const Toy& toy) {
                 for (int i = 0; i <= 128; ++i) {
                   const at::Tensor terms = at::full({2, kBlockValues}, i == 0 ? 1.0F : 0x1p-7F);
                   terms.select(1, 0).fill_(i == 0 ? 4 : 0);
                   const auto layer = [&](const Tensors& w, const at::Tensor&) {
                     return (w[0] * terms).sum();
                   };
                   toy.backward(toy.run(0, {}, layer), i == 128);
                 }
               },
               1};
    const Named exact = train_toy(job).gradients;
    job.settings.storage.compact_state = true;
    EXPECT_TRUE(agree(train_toy(job).gradients, exact, 4 * FLT_EPSILON)) << "ZeRO-" << zero;
  }
}

}  // namespace
}  // namespace farspan::storage_test
