#include "engine/training.h"
#include "engine/two_sites.h"
#include "frontends/cli/advice.h"
#include "frontends/cli/resolve.h"
#include "frontends/cli/site_job.h"
#include "models/saved_run.h"
#include "train/agreement.h"

namespace farspan {
namespace {

using JobSettings = TrainingTest;
using testing::Not;

TEST_F(JobSettings, EachHasAFixedMeaningInCheckpointsThatLackIt) {
  for (const auto& [flag, value] : settings_of(Options(), Scope::kMathematics)) {
    if (flag == "--decay-steps") continue;  // it is part of a checkpoint's progress
    EXPECT_TRUE(settings_when_unrecorded().contains(flag)) << flag;
  }

  const Job job = job_of({1, "--weight-decay 0"});
  Manifest older{.settings = job.settings};
  older.settings.erase("--weight-decay");
  EXPECT_EQ(check_resume(job, older), std::nullopt);
  EXPECT_THAT(refusal_of([&] { check_resume(job_of({1, "--weight-decay 0.01"}), older); }),
              HasSubstr("--weight-decay was 0 and is now 0.01"));
}

// Both sites take such a flag to have its default if the handshake lacks it.
TEST_F(JobSettings, ThatTheHandshakeMayLackKeepTheirDefaults) {
  for (const Option& option : option_table()) {
    if ((option.commands & kSentIfChanged) == 0) continue;
    const std::string flag = fmt::format("--{}", option.name);
    const bool is_recorded = option.scope == Scope::kMathematics;
    const std::string unset = option.is_switch() ? "false" : "not given";
    EXPECT_EQ(settings_of(Options(), Scope::kJob).at(flag),
              is_recorded ? settings_when_unrecorded().at(flag) : unset);
  }
}

TEST_F(JobSettings, RanksCompareHowAModelWithoutWeightsIsInitialised) {
  const std::vector<JobInputs> inputs{inputs_of({2}),
                                      inputs_of({2, "", R"("initializer_range": 0.1,)"})};
  const auto compare = [&](const Rank& rank) {
    check_ranks_agree(rank.context, rank.world, settings_of(inputs[rank.index], Scope::kJob));
  };
  EXPECT_THAT(Cluster(2).errors_of(compare),
              Each(HasSubstr("initializer_range (rank 0: 0.2; rank 1: 0.1)")));
}

TEST_F(JobSettings, SitesCompareItToo) {
  for (const auto& [at_edge, at_cloud] : {std::pair{0.02, 0.1}, {0.1, 0.02}, {0.1, 0.2}}) {
    const auto inputs = [&](double range, SiteRole role) {
      return inputs_of(
          {.config = fmt::format(R"("num_hidden_layers": 3, "initializer_range": {},)", range),
           .cloud_ranks = 1},
          role);
    };
    const JobInputs edge = inputs(at_edge, SiteRole::kEdge);
    const JobInputs cloud = inputs(at_cloud, SiteRole::kCloud);
    const auto meet = [&](const Rank&, const Peer& peer) {
      agree_on_job(is_cloud(peer) ? cloud : edge, peer).site->barrier();
    };
    EXPECT_THAT([&] { run_two_sites(Cluster(1), Cluster(1), folder_, meet); },
                testing::ThrowsMessage<Error>(HasSubstr("other settings in config.json")));
  }
}

TEST_F(JobSettings, AResumedRunComparesItOnlyIfFrozenWeightsAreDrawnAgain) {
  const char* other = R"("initializer_range": 0.1,)";
  EXPECT_EQ(check_resume(job_of({1, "", other}), {.settings = job_of({1}).settings}), std::nullopt);

  const Job changed = job_of({1, "--lora-rank 2", other});
  Manifest saved{.settings = job_of({1, "--lora-rank 2"}).settings};
  EXPECT_THAT(refusal_of([&] { check_resume(changed, saved); }),
              HasSubstr("initializer_range was 0.2 and is now 0.1"));
  saved.settings.erase(kInitializerSetting);  // as the first release saved it
  EXPECT_EQ(check_resume(changed, saved), std::nullopt);
}

class OutOfMemoryAdvice : public TrainingTest {
 protected:
  static constexpr const char* kDeep =
      R"("num_hidden_layers": 8, "hidden_size": 512, "intermediate_size": 2048,)";
  static constexpr const char* kFlags = "--optimizer adamw --micro-batch 4 ";
};

TEST_F(OutOfMemoryAdvice, NamesOnlyTheZeroLevelThatLowersThePeak) {
  const auto advice = [&](int ranks, const std::string& flags) {
    const JobInputs inputs = inputs_of({ranks, kFlags + flags, kDeep});
    return explain_memory(resolve_job(inputs), inputs.options);
  };
  EXPECT_THAT(advice(2, ""),
              AllOf(HasSubstr(", --zero 3"), HasSubstr("--recompute"), HasSubstr("--lora-rank")));
  EXPECT_THAT(advice(1, ""), HasSubstr("more ranks with --zero 3"));
  EXPECT_THAT(advice(2, "--zero 3 --recompute"),
              AllOf(Not(HasSubstr("--zero")), Not(HasSubstr("--recompute"))));
  EXPECT_THAT(advice(4, "--pp 2"), AllOf(Not(HasSubstr("--zero 3")), HasSubstr("--zero 1"),
                                         HasSubstr("--in-flight-mb")));
}

TEST_F(OutOfMemoryAdvice, SaysWhichFlagsACloudMustLeaveToItsEdge) {
  const Recipe recipe{.flags = kFlags, .config = kDeep, .cloud_ranks = 1};
  const JobInputs edge = inputs_of(recipe);
  const JobInputs cloud = inputs_of(recipe, SiteRole::kCloud);
  run_two_sites(Cluster(1), Cluster(1), folder_, [&](const Rank&, const Peer& peer) {
    const SiteJob agreed = agree_on_job(is_cloud(peer) ? cloud : edge, peer);
    const std::string advice = explain_memory(agreed.job, agreed.inputs.options);
    for (const std::string flag : {"--micro-batch 2", "--lora-rank 16", "--seq-len"}) {
      EXPECT_THAT(advice, HasSubstr(flag));
      EXPECT_EQ(advice.find(flag + " at the edge") != std::string::npos, is_cloud(peer)) << advice;
    }
  });
}

}  // namespace
}  // namespace farspan
