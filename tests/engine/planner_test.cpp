#include "planner/planner.h"

#include "engine/training.h"
#include "planner/cost_model.h"

namespace farspan {
namespace {

class CostEstimates : public TrainingTest {};

TEST_F(CostEstimates, HaveTheBytesAndTheStateThatTheTrainerMeasures) {
  for (const char* flags : {"",
                            "--wire 8bit",
                            "--grad-wire int4",
                            "--zero 1 --wire 8bit",
                            "--zero 2 --micro-batch 2",
                            "--zero 3",
                            "--zero 3 --prefetch-mb 1 --micro-batch 2 --wire 8bit",
                            "--zero 3 --prefetch-mb 0 --dtype bf16",
                            "--tp 2",
                            "--tp 2 --recompute",
                            "--pp 2",
                            "--zero 3 --lora-rank 8",
                            "--zero 3 --prefetch-mb 1",
                            "--zero 3 --prefetch-mb 0.3",
                            "--zero 2 --freeze mlp",
                            "--state 8bit",
                            "--zero 1 --state 8bit --dtype bf16",
                            "--zero 2 --state 8bit --dtype bf16 --weight-wire int4",
                            "--zero 3 --state 8bit --dtype bf16",
                            "--lora-rank 8 --quantize int8",
                            "--zero 3 --lora-rank 8 --quantize nf4 --wire 8bit"}) {
    const Recipe recipe{
        2, fmt::format("--optimizer adamw --steps 3 --seq-len 33 --bucket-mb 1 {}", flags),
        kLargeLayers, std::vector<SampleShape>(8, {32, 32})};
    Job job = job_of(recipe);
    job.batch.seq_len = 32;  // the last id of a row is only predicted
    const CostEstimate expected = estimate_cost(job);
    const std::vector<StepMetrics> steps = train(recipe).steps;
    for (const StepMetrics& step : steps)
      EXPECT_LE(step.sent_bytes, expected.most_sent_bytes) << flags << ", step " << step.step;
    const StepMetrics& measured = steps.back();
    EXPECT_NEAR(expected.sent_bytes / measured.sent_bytes, 1, 0.02) << flags;
    EXPECT_NEAR(expected.state_bytes() / measured.state_bytes, 1, 0.02) << flags;
  }
}

TEST_F(CostEstimates, BoundTheFirstStepOfATiedModelInWhichPrefetchingGuesses) {
  const Recipe recipe{2, "--zero 3 --prefetch-mb 0.3 --seq-len 33",
                      fmt::format(R"({} "tie_word_embeddings": true,)", kLargeLayers),
                      std::vector<SampleShape>(8, {32, 32})};
  const std::vector<StepMetrics> steps = train(recipe).steps;
  ASSERT_GT(steps[0].sent_bytes, 1.02 * steps[1].sent_bytes);
  const double bound = estimate_cost(job_of(recipe)).most_sent_bytes;
  EXPECT_GE(bound, steps[0].sent_bytes);
  EXPECT_LT(bound, 1.02 * steps[0].sent_bytes);
}

TEST_F(CostEstimates, ChooseByMemoryAndLinkForAModelOfAnySize) {
  Job job = job_of({1, "--batch 2048 --dtype bf16 --optimizer adamw --wire 8bit"});
  job.batch.seq_len = 4096;
  job.model.source.architecture =
      Engines().read(R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192,
      "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8})",
                     "70B");
  Machines machines{.ranks = 1024,
                    .ranks_per_host = 8,
                    .memory_bytes = 80e9,
                    .flops = 600e12,
                    .link = 50e9,
                    .inside_host = 300e9,
                    .gpus = true};
  const std::vector<Candidate> plans = plan_layouts(job, machines);
  ASSERT_FALSE(plans.empty());
  // Six FLOPs per weight per token, at the GPUs' full speed, is a floor.
  EXPECT_GT(plans[0].cost.seconds, 6 * 69e9 * 2048 * 4096 / (1024 * 600e12));
  for (const Candidate& plan : plans) {
    // The ZeRO paper's count of the state alone, for 70.5 B weights, must fit in every plan.
    const Layout& layout = plan.layout;
    const double shards = layout.shards();
    const double per_weight =
        2 / (layout.zero == 3 ? shards : 1) + 4 / (layout.zero >= 2 ? shards : 1) + 12 / shards;
    const double state = per_weight * 70.5e9 / layout.tp / layout.pp;
    EXPECT_LT(state, 80e9) << "tp " << layout.tp << ", pp " << layout.pp << ", ZeRO-"
                           << layout.zero;
    EXPECT_GT(plan.cost.peak_bytes(), state);
  }
  // With ten times the memory, more layouts fit.
  Machines roomy = machines;
  roomy.memory_bytes *= 10;
  EXPECT_GT(plan_layouts(job, roomy).size(), plans.size());

  machines.link /= 1000;
  EXPECT_THAT(plan_layouts(job, machines)[0].layout.pp, testing::Gt(1));
  machines.ranks = 8;
  EXPECT_THAT(plan_layouts(job, machines), testing::IsEmpty());
}

}  // namespace
}  // namespace farspan
