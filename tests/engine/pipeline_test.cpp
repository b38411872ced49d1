
#include "engine/training.h"

namespace farspan {
namespace {

constexpr const char* kDeepAndTied =
    R"("num_hidden_layers": 5, "tie_word_embeddings": true, "attention_dropout": 0.25,)";

struct Side {
  int ranks = 0;
  std::string flags;
};

class Pipelines : public TrainingTest {
 protected:
  static Recipe recipe_of(const Side& edge, const Side& cloud, const std::string& flags) {
    return {.ranks = edge.ranks,
            .flags = fmt::format("--clip 0.5 --weight-decay 0.1 {} {}", flags, edge.flags),
            .config = kDeepAndTied,
            .cloud_ranks = cloud.ranks,
            .cloud_flags = cloud.flags};
  }

  AssertionResult matches(const Side& edge, const Side& cloud = {},
                          const std::string& flags = "--micro-batch 2") const {
    return same_training(train(recipe_of(edge, cloud, flags)), train(recipe_of({1}, {}, flags)))
           << fmt::format(" ({} ranks, {}; cloud: {} ranks, {}; {})", edge.ranks, edge.flags,
                          cloud.ranks, cloud.flags, flags);
  }
};

TEST_F(Pipelines, AtOneSiteTrainAsOneRank) {
  EXPECT_TRUE(matches({2, "--pp 2"}));
  EXPECT_TRUE(matches({3, "--pp 3"}));
  EXPECT_TRUE(matches({3, "--pp 3 --stage-layers 0,1,4,0 --recompute"}));
  EXPECT_TRUE(matches({4, "--pp 2 --tp 2"}));
  EXPECT_TRUE(matches({4, "--pp 2 --zero 1 --shares 3,1"}));
  EXPECT_TRUE(matches({4, "--pp 2 --zero 2"}));
  EXPECT_TRUE(matches({8, "--pp 2 --tp 2 --zero 3"}));
}

TEST_F(Pipelines, AtUnequalSitesTrainAsOneRank) {
  EXPECT_TRUE(matches({1}, {1}));
  EXPECT_TRUE(matches({1}, {2, "--tp 2"}));
  EXPECT_TRUE(matches({2, "--tp 2"}, {1}));
  EXPECT_TRUE(matches({2, "--tp 2"}, {3, "--tp 3"}));
  EXPECT_TRUE(matches({1}, {3, "--zero 3"}));
  EXPECT_TRUE(matches({2, "--zero 2"}, {1}));
  EXPECT_TRUE(matches({2}, {3}));
  EXPECT_TRUE(matches({2, "--pp 2 --edge-layers 2,1"}, {8, "--pp 2 --tp 2 --zero 3 --recompute"}));
}

TEST_F(Pipelines, TakeAnyNumberOfMicroBatches) {
  EXPECT_TRUE(matches({3, "--pp 3"}, {}, "--micro-batch 8"));
  EXPECT_TRUE(matches({3, "--pp 3"}, {}, "--micro-batch 4"));
  EXPECT_TRUE(matches({4, "--pp 2 --zero 3"}, {}, "--micro-batch 3"));
  EXPECT_TRUE(matches({1}, {2, "--zero 3"}, "--micro-batch 3"));
  EXPECT_TRUE(matches({2, "--zero 3"}, {3, "--zero 3"}, "--micro-batch 8"));
  EXPECT_TRUE(matches({2, "--tp 2"}, {3, "--tp 3"}, "--micro-batch 1"));
}

TEST_F(Pipelines, ClipByAnyNormAsOneRank) {
  for (const char* type : {"3", "inf"}) {
    const std::string flags = fmt::format("--micro-batch 2 --clip 0.02 --norm-type {}", type);
    EXPECT_TRUE(matches({2, "--pp 2"}, {}, flags));
    EXPECT_TRUE(matches({1}, {2}, flags));
  }
}

TEST_F(Pipelines, TheirDepthChangesNoBit) {
  for (const Side& cloud : {Side{}, Side{2, "--pp 2"}}) {
    const auto with = [&](const char* room) {
      return train(recipe_of({2, fmt::format("--pp 2 --in-flight-mb {}", room)}, cloud,
                             "--micro-batch 1 --steps 3 --batch 11"));
    };
    const Trained shallow = with("0.000001");
    const Trained deep = with("1000");
    EXPECT_EQ(shallow.steps.back().in_flight, 1);
    EXPECT_GT(deep.steps.front().in_flight, 1);
    EXPECT_TRUE(same_training(deep, shallow, 0));
  }
}

TEST_F(Pipelines, EvaluateForwardOnlyAndChangeNoBit) {
  Recipe alone = recipe_of({1}, {}, "");
  alone.evaluates = true;
  const double expected = train(alone).steps.back().eval_loss.value_or(0);
  for (const auto& [edge, cloud] :
       {std::pair{Side{4, "--pp 2 --zero 3"}, Side{}}, {Side{2}, Side{2, "--tp 2"}}}) {
    Recipe recipe = recipe_of(edge, cloud, "--micro-batch 3");
    const Trained unbroken = train(recipe);
    recipe.evaluates = true;
    const Trained run = train(recipe);
    EXPECT_TRUE(same_training(run, unbroken, 0));
    EXPECT_NEAR(run.steps.back().eval_loss.value_or(0), expected, kReorderedSum * expected);
  }
}

TEST_F(Pipelines, ANanInTheCloudSkipsTheStepAtBothSites) {
  Recipe recipe = recipe_of({1}, {2}, "--micro-batch 2 --steps 1");
  recipe.poisons = {{1, 2, NAN}};
  const Trained run = train(recipe);
  EXPECT_TRUE(run.steps[0].skipped);
  EXPECT_TRUE(identical(run.weights, run.first_weights));
}

TEST_F(Pipelines, QuantizedActivationsStayNearExactAndReportTheirError) {
  const auto one_step = [&](const std::string& wire) {
    Recipe recipe = recipe_of({1}, {1}, "--steps 1 --micro-batch 4 --wire " + wire);
    // A message's outlier and scales would outweigh a few narrow tokens.
    recipe.config = kLargeLayers;
    recipe.samples.assign(8, {32, 32});
    return train(recipe);
  };
  const Trained exact = one_step("exact");
  const Trained quantized = one_step("8bit");
  const double error = quantized.steps[0].wire_errors.at("activation_wire_error");
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 4 * wire_rounding(Wire::kInt8));  // a block's peak is some 3 deviations
  EXPECT_NEAR(quantized.steps[0].loss, exact.steps[0].loss, error * exact.steps[0].loss);
  EXPECT_LT(quantized.steps[0].sent_bytes, 0.3 * exact.steps[0].sent_bytes);
}

}  // namespace
}  // namespace farspan
