#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/support.h"
#include "format/support.h"
#include "frontends/cli/job_inputs.h"
#include "sites/link/site_link.h"
#include "train/metrics.h"

namespace farspan {

// A row whose last `supervised` targets count.
struct SampleShape {
  int64_t tokens;
  int64_t supervised;
};

// A NaN or an infinity in one rank's gradient of kPoisonedName.
struct Poison {
  int64_t step;
  int rank;
  float value;
};
constexpr const char* kPoisonedName = "model.layers.1.mlp.down_proj.weight";

struct Recipe {
  int ranks = 1;
  // As on the command line, such as "--tp 2 --recompute". They follow the fixture's own:
  // two steps of SGD on eight rows, unclipped.
  std::string flags;
  // Members of config.json, each followed by a comma, in place of the small decoder's own.
  std::string config;
  std::vector<SampleShape> samples = {{5, 3},  {61, 60}, {17, 17}, {9, 0}, {1, 1}, {12, 12},
                                      {12, 7}, {4, 4},   {7, 7},   {2, 1}, {10, 5}};
  std::vector<int> hosts;  // by rank; none: each has its own
  std::vector<Poison> poisons;
  bool evaluates = false;  // on all the rows, after each step
  int cloud_ranks = 0;     // if any, the ranks above are an edge's
  std::string cloud_flags;
  bool on_nccl = false;
  bool on_cpu = false;                // even if the tests have GPUs
  std::optional<int64_t> sync_every;  // if set, the ranks are a coordinator's one site
};

// Members of config.json for layers that are large enough for NCCL's own collectives.
constexpr const char* kLargeLayers =
    R"("hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4,
    "head_dim": 32, "vocab_size": 384, "num_hidden_layers": 4, "initializer_range": 0.05,)";

constexpr double kDecoderLearningRate = 0.25;

struct Trained {
  Cluster cluster;
  std::vector<StepMetrics> steps;
  std::vector<std::string> blames;  // by step
  Named first_weights;
  Named weights;
  Named second_moments;

  Named changes() const;
  at::Tensor column(double StepMetrics::* field) const;
};

// The one way in which these tests reach the trainer.
class TrainingTest : public FolderTest {
 public:
  // Set by the test program that has them.
  static inline const Gpus* gpus = nullptr;

 protected:
  JobInputs inputs_of(const Recipe& recipe, SiteRole site = SiteRole::kEdge) const;
  Job job_of(const Recipe& recipe) const;
  // Takes the rows in order. Fails the test unless every rank reports the same.
  Trained train(const Recipe& recipe) const;
  // The whole run, with its checkpoint and export in `folder_ / "out"`. Returns each rank's error.
  std::vector<std::string> run_to_the_end(const Recipe& recipe) const;

  // The recipe's losses, norms and weights are those of one CPU rank that runs each batch whole.
  AssertionResult matches_one_rank(const Recipe& recipe, const std::string& layout_flags) const;
};

AssertionResult same_training(const Trained& actual, const Trained& expected,
                              double tolerance = kReorderedSum);

}  // namespace farspan
