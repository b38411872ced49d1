#include "engine/training.h"
#include "planner/traffic.h"

// Every layout against one rank. The first batch has rows with 3, 60, 17 and 0 supervised tokens,
// and the second is short.
namespace farspan {
namespace {

constexpr const char* kTied = R"("tie_word_embeddings": true,)";
constexpr const char* kBiases = R"("attention_bias": true, "mlp_bias": true,)";

struct LayoutCase {
  int ranks;
  std::string flags;
  std::vector<int> hosts;
};

void PrintTo(const LayoutCase& layout, std::ostream* out) {
  *out << layout.ranks << " ranks, " << layout.flags;
}

std::vector<LayoutCase> layout_cases() {
  std::vector<LayoutCase> cases = {
      {1, "--micro-batch 3"},
      {2, "--shares 3,1 --micro-batch 2"},
      {3, "--shares 1,20,3 --zero 3 --micro-batch 2"},
      {3, "--zero 1 --micro-batch 1"},
      {3, "--zero 2 --micro-batch 1"},
      {4, "--zero 1 --shard-ranks 2"},
      {4, "--zero 2 --shard-ranks 2 --micro-batch 1"},
      {4, "--zero 3 --shard-ranks 2 --micro-batch 1"},
      {2, "--zero 3 --shard-ranks 1"},
      {4, "--zero 3", {0, 0, 1, 1}},
      {3, "--zero 0", {0, 1, 1}},
      {4, "--tp 4", {0, 0, 0, 1}},
      {4, "--tp 2"},
      {4, "--tp 2 --zero 1"},
      {4, "--tp 2 --zero 2 --micro-batch 2 --recompute"},
      {8, "--tp 2 --zero 3 --shard-ranks 2"},
  };
  for (const int ranks : {1, 2, 3, 4}) {
    for (const int zero : {0, 1, 2, 3}) cases.push_back({ranks, fmt::format("--zero {}", zero)});
    if (ranks == 1) continue;
    cases.push_back({ranks, fmt::format("--tp {}", ranks)});
    cases.push_back({2 * ranks, fmt::format("--tp {} --zero 3 --micro-batch 2", ranks)});
  }
  return cases;
}

// NOLINTNEXTLINE(misc-multiple-inheritance): as GoogleTest adds a parameter to a fixture
class EveryLayout : public TrainingTest, public testing::WithParamInterface<LayoutCase> {
 protected:
  AssertionResult matches(const std::string& flags, const std::string& config) const {
    const auto& [ranks, layout, hosts] = GetParam();
    return matches_one_rank({.ranks = ranks, .flags = flags, .config = config, .hosts = hosts},
                            layout);
  }
};

INSTANTIATE_TEST_SUITE_P(, EveryLayout, testing::ValuesIn(layout_cases()), [](const auto& test) {
  std::string name = fmt::format("{}_ranks{}{}", test.param.ranks,
                                 test.param.hosts.empty() ? "" : "_on_2_hosts", test.param.flags);
  std::erase(name, ' ');
  std::ranges::replace_if(name, [](char letter) { return letter == '-' || letter == ','; }, '_');
  return name;
});

TEST_P(EveryLayout, TrainsAsOneRank) {
  EXPECT_TRUE(matches("", ""));
}

TEST_P(EveryLayout, ClipsATiedModelWithBiasesAndOneKvHeadAsOneRank) {
  EXPECT_TRUE(matches("--clip 0.5 --weight-decay 0.1",
                      fmt::format(R"({} {} "num_key_value_heads": 1,)", kTied, kBiases)));
}

using Layouts = TrainingTest;

TEST_F(Layouts, AnyNormClipsAsOnOneRank) {
  for (const char* type : {"3", "40", "inf"}) {
    const Recipe recipe{4, fmt::format("--clip 0.02 --norm-type {}", type), kTied};
    EXPECT_TRUE(matches_one_rank(recipe, "--zero 0"));
    EXPECT_TRUE(matches_one_rank(recipe, "--tp 2 --zero 3"));
  }
}

TEST_F(Layouts, KvHeadsAreReplicatedWhereThereAreFewerThanRanks) {
  const std::string config =
      fmt::format(R"("num_attention_heads": 8, "num_key_value_heads": 2, {})", kBiases);
  EXPECT_TRUE(matches_one_rank({2, "--clip 0.5", config}, "--tp 2"));
  EXPECT_TRUE(matches_one_rank({4, "--clip 0.5", config}, "--tp 4"));
  EXPECT_TRUE(matches_one_rank({8, "--clip 0.5", config}, "--tp 4 --zero 3"));
  EXPECT_THAT(refusal_of([&] { job_of({3, "--tp 3", config}); }), HasSubstr("1, 2, 4 or 8"));
}

TEST_F(Layouts, OneRowOnThreeRanks) {
  for (const char* layout : {"--zero 0", "--zero 1", "--zero 2", "--zero 3"}) {
    EXPECT_TRUE(matches_one_rank({3, "--batch 1"}, layout));
  }
}

TEST_F(Layouts, MicroBatchesAreFilledByTokens) {
  // One replica has 2400 tokens, and the other 80.
  std::vector<SampleShape> samples(40, {60, 30});
  samples.resize(80, {2, 2});
  const Trained expected =
      train({.flags = "--batch 80 --steps 1 --micro-batch 80", .samples = samples, .on_cpu = true});
  const auto with = [&](const char* flags) {
    return train({2, fmt::format("--batch 80 --steps 1 --zero 3 {}", flags), "", samples});
  };
  const Trained filled = with("--seq-len 4096");
  EXPECT_TRUE(same_training(filled, expected));
  EXPECT_EQ(filled.cluster.calls(0, "replicas"),
            with("--micro-batch 20").cluster.calls(0, "replicas"));
}

TEST_F(Layouts, SequencesOfFiveTokensAndOfOneOverTwoRanks) {
  EXPECT_TRUE(matches_one_rank({2, "--batch 1", kBiases, {{5, 5}, {1, 1}}}, "--tp 2"));
}

TEST_F(Layouts, OverlapAndKeptInputsChangeOnlyRounding) {
  // Enough tokens for several rounds of each transfer.
  const Recipe recipe{2, "--batch 18 --steps 1", kBiases, std::vector<SampleShape>(18, {61, 40})};
  for (const char* layout : {"--tp 2", "--tp 2 --no-overlap", "--tp 2 --keep-inputs"}) {
    EXPECT_TRUE(matches_one_rank(recipe, layout));
  }
}

TEST_F(Layouts, DropoutGivesTheSameResultInEvery) {
  const std::string config = R"("attention_dropout": 0.5, "num_key_value_heads": 2,)";
  EXPECT_TRUE(matches_one_rank({1, "", config}, "--micro-batch 3 --recompute"));
  EXPECT_TRUE(matches_one_rank({3, "", config}, "--zero 3"));
  EXPECT_TRUE(matches_one_rank({4, "", config}, "--tp 4"));
  EXPECT_TRUE(matches_one_rank({4, "", config}, "--tp 2 --zero 3 --recompute --micro-batch 2"));
}

TEST_F(Layouts, LoraWithDropoutAndATrainedEmbeddingGivesTheSameResultInEvery) {
  const std::string lora = "--lora-rank 2 --steps 3 --lora-targets all-linear,embed_tokens ";
  const Recipe recipe{4, lora + "--lora-dropout 0.3", kTied};
  for (const char* layout : {"--tp 4", "--tp 2 --zero 3 --recompute", "--pp 2 --micro-batch 2"})
    EXPECT_TRUE(matches_one_rank(recipe, layout));
  EXPECT_FALSE(same_training(train({1, recipe.flags, kTied}), train({1, lora, kTied})));
}

TEST_F(Layouts, FrozenWeightsGiveTheSameResultInEvery) {
  for (const char* frozen : {"embed_tokens,layers.0", "lm_head,mlp,layers.1.self_attn"}) {
    const Recipe recipe{4, fmt::format("--clip 0.5 --freeze {}", frozen), kBiases};
    for (const char* layout : {"--zero 1", "--tp 2 --zero 3", "--pp 2 --zero 2 --micro-batch 2"})
      EXPECT_TRUE(matches_one_rank(recipe, layout));
  }
}

TEST_F(Layouts, RecomputationAndPrefetchChangeNoBit) {
  for (const std::string layout : {"--zero 3", "--zero 3 --wire 8bit", "--zero 3 --tp 2"}) {
    const auto with = [&](const char* flags) {
      return train({4, fmt::format("{} --micro-batch 1 --clip 0.5 {}", layout, flags), kTied});
    };
    const Trained usual = with("");
    for (const char* flags :
         {"--recompute", "--prefetch-mb 0", "--prefetch-mb 0.000001", "--prefetch-mb 1000000"}) {
      EXPECT_TRUE(same_training(with(flags), usual, 0)) << layout << " " << flags;
    }
  }
}

// The norm is summed shard by shard, so it may differ in its last bits, and these do not clip.
TEST_F(Layouts, TheBucketSizeChangesNoBitOfTheWeights) {
  for (const int zero : {0, 1, 2, 3}) {
    const auto with = [&](const char* size) {
      return train({3, fmt::format("--zero {} --micro-batch 2 --bucket-mb {}", zero, size)})
          .weights;
    };
    const Named usual = with("8");
    EXPECT_TRUE(identical(with("0.000001"), usual)) << "ZeRO-" << zero;
    EXPECT_TRUE(identical(with("0.01"), usual)) << "ZeRO-" << zero;
  }
}

class BytesSent : public TrainingTest {
 protected:
  static constexpr int64_t kWidth = 64;
  static constexpr int64_t kTokens = 16;  // of a row

  // Every matrix fills whole blocks, so that little is padding.
  Trained one_step(int ranks, const std::string& flags, std::vector<int> hosts = {}) const {
    return train({ranks, "--steps 1 --prefetch-mb 0 " + flags,
                  R"("vocab_size": 288, "hidden_size": 64, "intermediate_size": 64,
                     "num_attention_heads": 4, "head_dim": 16,)",
                  std::vector<SampleShape>(8, {kTokens, kTokens}), std::move(hosts)});
  }

  static int64_t weight_count(const Trained& run) {
    int64_t count = 0;
    for (const auto& [name, weight] : run.weights) count += weight.numel();
    return count;
  }
};

TEST_F(BytesSent, ByReplicasAreThoseOfThePlan) {
  for (const Wire wire : {Wire::kExact, Wire::kInt8}) {
    for (const Layout& layout : {Layout{.ranks = 4},
                                 {.ranks = 4, .zero = 1},
                                 {.ranks = 2, .zero = 2},
                                 {.ranks = 4, .zero = 2, .shard_ranks = 2},
                                 {.ranks = 4, .zero = 3}}) {
      const std::string flags = fmt::format(
          "--micro-batch 1 --grad-wire {0} --weight-wire {0} --zero {1} {2}", wire_name(wire),
          layout.zero, layout.shard_ranks > 0 ? "--shard-ranks 2" : "");
      // The first step has no earlier all-reduce to finish.
      const Trained run = one_step(layout.ranks, flags + " --steps 2");
      TrafficFacts facts{.layers = 2, .slots = 8 / layout.ranks};
      facts.gradient_bytes = facts.weight_bytes = encoded_bytes(wire, weight_count(run));
      const double planned = bytes_per_step(layout, facts);
      // Norm weights are 0.4% of the values and travel exact. Under ZeRO-3 the embedding and the
      // head, 39% of the values, make two of the three trips that the plan allows for.
      double sent = 0;
      for (const auto& [field, bytes] : run.steps[1].wire_bytes) sent += bytes;
      EXPECT_LE(sent, 1.02 * planned) << flags;
      EXPECT_GE(sent, (layout.zero == 3 ? 0.86 : 0.99) * planned) << flags;
    }
  }
}

TEST_F(BytesSent, ByATensorGroupAreThoseOfThePlan) {
  for (const std::string flags : {"", "--keep-inputs", "--recompute"}) {
    const Trained run = one_step(4, "--tp 4 " + flags);
    TrafficFacts facts{.activation_bytes = 8 * kTokens * kWidth * 4, .layers = 2};
    facts.recompute = flags == "--recompute";
    facts.keep_inputs = !flags.empty();
    const double planned = bytes_per_step({.ranks = 4, .tp = 4}, facts);
    // Each of three peers also gets three statistics a token, and the gradients of five norms.
    const int64_t besides = 3 * 4 * (3 * 8 * kTokens + 5 * (kWidth + 2));
    EXPECT_GE(run.steps[0].sent_bytes, planned) << flags;
    EXPECT_LE(run.steps[0].sent_bytes, planned + besides) << flags;
  }
}

TEST_F(BytesSent, BetweenTwoHostsDoNotGrowWithTheirRanks) {
  for (const char* flags : {"--zero 0", "--zero 3 --wire 8bit"}) {
    const int64_t single = one_step(2, flags).cluster.bytes_between_hosts();
    EXPECT_LE(one_step(4, flags, {0, 0, 1, 1}).cluster.bytes_between_hosts(), 1.02 * single);
  }
}

}  // namespace
}  // namespace farspan
