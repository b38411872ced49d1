#include "engine/training.h"
#include "train/trainer.h"

namespace farspan {
namespace {

class OnNccl : public TrainingTest {};

TEST_F(OnNccl, ExactWiresUseItsCollectivesAndTrainAsOneRank) {
  const Trained alone = train({1, "", kLargeLayers});
  for (const auto& [ranks, flags] :
       {std::pair{2, ""}, {3, "--zero 2 --micro-batch 2"}, {4, "--zero 3 --tp 2"}}) {
    const Trained split =
        train({.ranks = ranks, .flags = flags, .config = kLargeLayers, .on_nccl = true});
    EXPECT_TRUE(same_training(split, alone)) << flags;
    EXPECT_GT(split.cluster.calls(0, "collectives of replicas"), 0) << flags;
  }
}

TEST_F(OnNccl, QuantizedWiresTrainAsOnOtherBackends) {
  const std::string flags = "--zero 3 --tp 2 --wire 8bit";
  EXPECT_TRUE(
      same_training(train({.ranks = 4, .flags = flags, .config = kLargeLayers, .on_nccl = true}),
                    train({4, flags, kLargeLayers})));
}

TEST_F(OnNccl, ARankCountsAsWaitingAllThroughAStep) {
  const Job job = job_of({.ranks = 2, .on_nccl = true});
  for (const bool on_nccl : {true, false}) {
    const Cluster cluster(2);
    if (on_nccl) cluster.offer_nccl_collectives();
    cluster.run([&](const Rank& rank) {
      const Site site(rank.context, rank.world);
      Trainer trainer(
          job, Mesh::make(rank.context, job.parallel.layout, rank.world, rank.make_group), site);
      std::optional<bool> was_waiting;
      const auto look = [&] {
        was_waiting = rank.context.activity()->waiting();
        return 0;
      };
      trainer.step({.samples = {0, 1}, .stop_signal = look});
      EXPECT_EQ(was_waiting, on_nccl);
      trainer.finish_update();
    });
  }
}

TEST_F(OnNccl, ACollectiveOfNothingMakesNoCall) {
  const Cluster cluster(2);
  cluster.offer_nccl_collectives();
  cluster.run([](const Rank& rank) {
    const at::Tensor none = at::empty({0});
    all_gather(rank.world, {{{none, none}, none}});
    reduce_scatter(rank.world, {{{none, none}, none}});
    all_reduce(rank.world, {{none}});
  });
  EXPECT_EQ(cluster.calls(0), 0);
}

}  // namespace
}  // namespace farspan
