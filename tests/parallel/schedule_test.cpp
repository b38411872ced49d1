#include "parallel/pipeline/schedule.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "parallel/layout.h"
#include "parallel/pipeline/depth_tuner.h"
#include "parallel/pipeline/partition.h"
#include "sites/split_placement.h"

namespace farspan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

PhaseCosts even_costs(PipelineTopology topology, int64_t compute, int64_t transit) {
  PhaseCosts costs{std::vector<int64_t>(topology.phases(), compute),
                   std::vector<int64_t>(topology.phases(), transit)};
  costs.transit[topology.chunks() - 1] = costs.transit.back() = 0;
  return costs;
}

TEST(Schedules, NoRandomLayoutDeadlocks) {
  std::mt19937_64 random(6);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    const PipelineTopology topology{1 + below(6)};
    PhaseCosts costs;
    for (int phase = 0; phase < topology.phases(); ++phase) {
      costs.compute.push_back(1 + below(100));
      costs.transit.push_back(below(1000));
    }
    const std::vector<int64_t> offsets =
        warmup_offsets(topology, costs, topology.stages == 1 ? 1 : 1 + below(20));
    const int micro_batches = below(14);
    const bool forward_only = below(4) == 0;

    // Each stage deals to any number of replicas, in any way.
    Schedule schedule(topology.stages);
    size_t actions = 0;
    for (int stage = 0; stage < topology.stages; ++stage) {
      std::vector<std::vector<int64_t>> own(1 + below(4));
      for (int m = 0; m < micro_batches; ++m) own[random() % own.size()].push_back(m);
      for (const auto& mine : own) {
        schedule[stage].push_back(actions_of(topology, offsets, stage, mine, forward_only));
        actions += schedule[stage].back().size();
      }
    }
    ASSERT_EQ(actions, micro_batches * (forward_only ? topology.chunks() : topology.phases()));
    ASSERT_TRUE(simulate(topology, schedule, costs).has_value()) << "trial " << trial;
  }
}

TEST(Schedules, TheCheckFindsADeadlock) {
  const PipelineTopology topology{2};
  const PhaseCosts costs = even_costs(topology, 1, 1);
  Schedule schedule = assign_micro_batches(topology, warmup_offsets(topology, costs, 1), {1, 1}, 2);
  // The second stage waits for a micro-batch that the first sends only after this one is back.
  schedule[1][0] = actions_of(topology, warmup_offsets(topology, costs, 4), 1, {0, 1}, false);
  EXPECT_FALSE(simulate(topology, schedule, costs).has_value());
}

TEST(Schedules, TheDepthIsWhatTheFirstStageKeeps) {
  const PipelineTopology topology{3};
  for (const int64_t depth : {1, 2, 5, 9}) {
    const Schedule schedule = assign_micro_batches(
        topology, warmup_offsets(topology, even_costs(topology, 10, 3), depth), {1, 1, 1}, 20);
    int64_t kept = 0;
    int64_t most = 0;
    for (const Action action : schedule[0][0]) {
      kept += (action.phase == 0 ? 1 : 0) - (action.phase == topology.phases() - 1 ? 1 : 0);
      most = std::max(most, kept);
    }
    EXPECT_EQ(most, depth);
  }
}

TEST(Schedules, OneInFlightTakesTheWholePathEachTime) {
  const PipelineTopology topology{2};
  const PhaseCosts costs = even_costs(topology, 10, 7);
  EXPECT_EQ(simulate(topology,
                     assign_micro_batches(topology, warmup_offsets(topology, costs, 1), {1, 1}, 5),
                     costs),
            5 * (6 * 10 + 4 * 7));
}

TEST(Schedules, ALongerLinkGetsADeeperPipelineWithinTheMemory) {
  const PipelineTopology topology{2};
  const int64_t near = choose_depth(topology, {1, 1}, 64, even_costs(topology, 100, 10), 1000);
  const int64_t far = choose_depth(topology, {1, 1}, 64, even_costs(topology, 100, 1000), 1000);
  EXPECT_LE(near, 4);
  EXPECT_GE(far, (6 * 100 + 4 * 1000) / 400);  // the path over the busier stage's share
  EXPECT_LE(choose_depth(topology, {1, 1}, 64, even_costs(topology, 100, 1000), 5), 5);
}

int64_t tuned_depth(double transit, double clock_offset, double limit) {
  const PipelineTopology topology{2};
  DepthTuner tuner(topology, {1, 1});
  EXPECT_EQ(tuner.offsets(64).back() + 1, 2);
  const auto clock = [&](int phase) { return topology.stage_of(phase) == 1 ? clock_offset : 0; };
  for (int phase = 0; phase < topology.phases(); ++phase) tuner.record_compute(phase, 0.01);
  for (const int phase : {0, 1, 3, 4}) {
    tuner.record_departure(phase, phase + clock(phase));
    tuner.record_arrival(phase, phase + transit + clock(phase + 1));
  }
  tuner.record_in_flight_limit(limit + 5);
  tuner.record_in_flight_limit(limit);
  tuner.update(tuner.take_timings());
  return tuner.offsets(64).back() + 1;
}

TEST(DepthTuner, FollowsTheLinkAndTheMemoryButNotTheClocks) {
  EXPECT_GT(tuned_depth(0.0625, 0, 100), tuned_depth(0.001, 0, 100));
  EXPECT_EQ(tuned_depth(0.0625, 4096, 100), tuned_depth(0.0625, 0, 100));
  EXPECT_LE(tuned_depth(0.0625, 0, 3), 3);
  EXPECT_GE(tuned_depth(NAN, 0, INFINITY), 1);
}

// The first and the end layer of each chunk of a site.
std::vector<int64_t> bounds_of(int64_t layers, double head_cost, int stages,
                               const std::optional<SiteSplit>& split = {},
                               const std::vector<int64_t>& counts = {}) {
  std::vector<int64_t> bounds;
  for (const Interval chunk : place_stages({{0, layers}, head_cost, stages, counts},
                                           {.ranks = stages, .pp = stages}, split)
                                  .layers) {
    bounds.insert(bounds.end(), {chunk.start, chunk.start + chunk.length});
  }
  return bounds;
}

SiteSplit edge(std::vector<int64_t> edge_layers) {
  return {SiteRole::kEdge, std::move(edge_layers)};
}

SiteSplit cloud(std::vector<int64_t> edge_layers) {
  return {SiteRole::kCloud, std::move(edge_layers)};
}

TEST(LayerPlans, BalanceTheHeadAgainstLayers) {
  EXPECT_THAT(bounds_of(12, 0, 1), ElementsAre(0, 12));
  EXPECT_THAT(bounds_of(12, 3, 3), ElementsAre(0, 0, 0, 5, 5, 10, 10, 12));
  EXPECT_THAT(bounds_of(4, 50, 3), ElementsAre(0, 0, 0, 2, 2, 4, 4, 4));
  EXPECT_THAT(bounds_of(12, 3, 3, {}, {1, 5, 5, 1}), ElementsAre(0, 1, 1, 6, 6, 11, 11, 12));
}

TEST(LayerPlans, GiveTheEdgeTheEndsAndTheCloudTheMiddle) {
  EXPECT_THAT(bounds_of(12, 1, 1, edge({2, 3})), ElementsAre(0, 2, 9, 12));
  EXPECT_THAT(bounds_of(12, 1, 2, edge({2, 3})), ElementsAre(0, 0, 0, 2, 9, 12));
  EXPECT_THAT(bounds_of(12, 1, 2, cloud({2, 3})), ElementsAre(2, 6, 6, 9));
}

TEST(LayerPlans, FollowTheSpeedsOfTheStages) {
  const auto counts = [](std::vector<double> speeds, double head_cost, bool has_ends = true) {
    const LayerPlan plan{{0, 12}, head_cost,        static_cast<int>(speeds.size()), {}, has_ends,
                         {},      std::move(speeds)};
    std::vector<int64_t> lengths;
    for (const Interval layers : plan.chunks()) lengths.push_back(layers.length);
    return lengths;
  };
  EXPECT_THAT(counts({3, 1}, 4), ElementsAre(0, 4, 8));
  EXPECT_THAT(counts({1, 3}, 4), ElementsAre(0, 12, 0));
  EXPECT_THAT(counts({100, 1, 1}, 0), ElementsAre(0, 1, 1, 10));
  EXPECT_THAT(counts({1, 2, 3}, 4, /*has_ends=*/false), ElementsAre(2, 4, 6));
}

TEST(LayoutsBySpeed, WaitForTheSlowestTensorParallelRankAndIgnoreNoise) {
  const Layout layout = Layout{.ranks = 8, .tp = 2, .pp = 2}.by_speed({9, 4, 2, 2, 1, 1, 1, 7});
  EXPECT_THAT(layout.shares, ElementsAre(100, 60));
  EXPECT_THAT(layout.stage_speeds, ElementsAre(100, 33.3));
  EXPECT_THAT(Layout{.ranks = 2}.by_speed({100, 95}).shares, ElementsAre());
}

TEST(LayerPlans, RefuseWhatCannotFit) {
  const auto refusal = [](const char* words) {
    return ThrowsMessage<InputError>(HasSubstr(words));
  };
  EXPECT_THAT([] { bounds_of(2, 0, 4); }, refusal("--pp 4 needs 3 layers"));
  EXPECT_THAT([] { bounds_of(4, 0, 1, edge({2, 2})); }, refusal("--edge-layers 2,2"));
  EXPECT_THAT([] { bounds_of(4, 0, 1, edge({2})); }, refusal("FRONT,BACK"));
  EXPECT_THAT([] { bounds_of(4, 0, 3, cloud({1, 1})); }, refusal("--pp 3 needs 3 layers"));
  EXPECT_THAT([] { bounds_of(4, 0, 2, {}, {2, 2}); }, refusal("--stage-layers 2,2"));
  EXPECT_THAT([] { bounds_of(4, 0, 2, {}, {2, 0, 2}); }, refusal("--stage-layers 2,0,2"));
  EXPECT_THAT([] { bounds_of(6, 0, 1, edge({2, 1}), {1, 2}); }, refusal("as 2,1 does"));
}

TEST(PipelineLayouts, KeepEachStagesGroupsWithinIt) {
  const Layout layout{.ranks = 16, .tp = 2, .zero = 3, .shard_ranks = 2, .pp = 2};
  EXPECT_EQ(layout.stage_of(13), 1);
  EXPECT_THAT(layout.dp_group(13), ElementsAre(9, 11, 13, 15));
  EXPECT_THAT(layout.shard_group(13), ElementsAre(13, 15));
  EXPECT_THAT(layout.replicate_group(13), ElementsAre(9, 13));
  EXPECT_THAT((Layout{.ranks = 4, .shares = {3, 1}, .pp = 2}.owners(8)),
              ElementsAre(0, 0, 0, 1, 0, 0, 0, 1));
  EXPECT_THAT([] { (Layout{.ranks = 4, .pp = 3}.check()); },
              ThrowsMessage<InputError>(HasSubstr("--pp 3")));
}

}  // namespace
}  // namespace farspan
