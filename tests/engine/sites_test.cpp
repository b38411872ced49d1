#include <atomic>
#include <random>
#include <thread>

#include "engine/support.h"
#include "engine/two_sites.h"
#include "format/support.h"
#include "optim/norm.h"
#include "sites/split_site.h"

namespace farspan {
namespace {

using TwoSites = FolderTest;

std::unique_ptr<Site> site_of(const Peer& peer) {
  return make_split_site(peer, Wire::kExact, {{2}, 8, 1, 16});
}

StepStatistics no_statistics() {
  return {.pipeline = PipelineTimings(PipelineTopology{2}.phases())};
}

TEST_F(TwoSites, GradientsOf3AtTheEdgeAnd4InTwoCloudReplicasHaveTheNorm5) {
  run_two_sites(Cluster(1), Cluster(2), folder_, [](const Rank& rank, const Peer& peer) {
    Parameter weight("weight", {1});
    const Layout layout{.ranks = rank.world.size()};
    ShardedModel model({{"unit", {&weight}}}, {},
                       Mesh::make(rank.context, layout, rank.world, rank.make_group));
    const auto scaled = [&](const Tensors&) {
      return Tensors{weight.value().sum() * (is_cloud(peer) ? 2 : 3)};
    };
    model.backward(model.run(0, {}, scaled)[0], true);

    StepStatistics own = no_statistics();
    own.grad_norm = local_norm(model, 2);
    const double norm =
        *site_of(peer)->combine_over_sites(combine_over_ranks(model, own, 2), 2).grad_norm;
    EXPECT_DOUBLE_EQ(norm, 5);
    Optimizer(model, {OptimizerSpec::Kind::kSgd}).step({1, clip_factor(norm, 1), 1});
    EXPECT_NEAR(model.slices()[0].master.tensor().item<double>(), is_cloud(peer) ? -0.8 : -0.6,
                1e-6);
  });
}

TEST_F(TwoSites, StatisticsReachEveryRankThatMaySeeThem) {
  run_two_sites(Cluster(2), Cluster(3), folder_, [](const Rank& rank, const Peer& peer) {
    const bool odd_one = is_cloud(peer) && rank.index == 2;
    StepStatistics own = no_statistics();
    own.grad_norm = is_cloud(peer) ? 3 : 5;
    own.loss = 1;
    own.sent_bytes = is_cloud(peer) ? 10 + rank.index : 100;
    own.pipeline.in_flight_limit = odd_one ? 2 : 7;
    if (odd_one) own.stop_signal = 15;
    const ShardedModel model(
        {}, {},
        Mesh::make(rank.context, {.ranks = rank.world.size()}, rank.world, rank.make_group));
    const StepStatistics job =
        site_of(peer)->combine_over_sites(combine_over_ranks(model, own, INFINITY), INFINITY);

    EXPECT_EQ(job.grad_norm, 5);
    EXPECT_EQ(job.stop_signal, 15);
    EXPECT_EQ(job.pipeline.in_flight_limit, 2);
    EXPECT_EQ(job.wait_seconds, std::nullopt);
    // The edge's loss and costs never reach the cloud.
    EXPECT_EQ(job.loss, is_cloud(peer) ? 3 : 5);
    EXPECT_EQ(job.sent_bytes, is_cloud(peer) ? 12 : 100);
  });
}

TEST_F(TwoSites, NobodyLeavesABarrierBeforeALateRank) {
  for (const bool late_in_cloud : {false, true}) {
    std::atomic<int> arrived = 0;
    run_two_sites(Cluster(2), Cluster(2), folder_, [&](const Rank& rank, const Peer& peer) {
      if (rank.index == 1 && is_cloud(peer) == late_in_cloud)
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      ++arrived;
      site_of(peer)->barrier();
      EXPECT_EQ(arrived, 4);
    });
  }
}

TEST_F(TwoSites, AnEdgeEndsAnEvaluationInThePassAfterItsCloudHasLeft) {
  run_two_sites(Cluster(2), Cluster(1), folder_, [](const Rank& rank, const Peer& peer) {
    const std::unique_ptr<Site> site = site_of(peer);
    const StepPlan plan{StepPlan::Kind::kEvaluation, 3, {0, 0, 0, 0, 0, 0}, {{{0, 4}}}};
    EXPECT_EQ(site->share_plan(plan), plan);
    if (is_cloud(peer)) return;
    // This is what the gateway does in that pass.
    if (rank.index == 0) {
      EXPECT_EQ(peer.try_receive(MessageKind::kActivation, 4), std::nullopt);
    }
    EXPECT_THROW(site->share_plan(plan), PeerRestarted);
  });
}

TEST(LinkVersion1, ReadsAStepPlanBackAndNothingOutsideTheLimits) {
  const link_v1::PlanLimits limits{{2}, 4, 2, 100};
  const StepPlan plan{
      StepPlan::Kind::kTraining, 7, {0, 1, 2, 2, 3, 3}, {{{0, 100}, {1, 1}}, {{3, 9}}}};
  const std::string bytes = link_v1::encode_plan(plan);
  EXPECT_EQ(link_v1::decode_plan(bytes, limits), plan);
  EXPECT_LE(std::ssize(bytes), limits.encoded_bytes());
  EXPECT_THROW(link_v1::decode_plan(bytes.substr(0, bytes.size() - 1), limits), Error);

  std::mt19937_64 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string changed = bytes;
    changed[random() % changed.size()] =
        static_cast<char>(random() % 2 == 0 ? random() : random() % 5);
    StepPlan read;
    try {
      read = link_v1::decode_plan(changed, limits);
    } catch (const Error&) {
      continue;
    }
    ++accepted;
    ASSERT_TRUE(std::ranges::is_sorted(read.offsets));
    ASSERT_LE(std::ssize(read.micro_batches), limits.batch);
    for (int64_t m = 0; m < std::ssize(read.micro_batches); ++m) {
      ASSERT_THAT(read.tokens(m), testing::AllOf(testing::Ge(1), testing::Le(200)));
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace farspan
