#include "engine/training.h"
#include "sites/star/fragments.h"

namespace farspan {
namespace {

class Stars : public TrainingTest {
 protected:
  // Small buckets, so that fragments leave while backward goes on.
  AssertionResult matches(int ranks, const std::string& layout, int64_t sync_every = 0,
                          const std::string& flags = "") const {
    return matches_one_rank(
        {.ranks = ranks, .flags = "--steps 3 --bucket-mb 0.01 " + flags, .sync_every = sync_every},
        layout);
  }
};

TEST_F(Stars, ASiteInAnyLayoutTrainsAsOneRank) {
  EXPECT_TRUE(matches(1, "--micro-batch 3"));
  EXPECT_TRUE(matches(2, "--shares 3,1"));
  EXPECT_TRUE(matches(3, "--zero 1", 0, "--clip 0.1"));
  EXPECT_TRUE(matches(4, "--zero 3 --shard-ranks 2 --micro-batch 1"));
  EXPECT_TRUE(matches(4, "--tp 2 --zero 2"));
  EXPECT_TRUE(matches(4, "--pp 2 --tp 2"));
  EXPECT_TRUE(matches(2, "--tp 2", 0, "--lora-rank 4"));
  EXPECT_TRUE(matches(2, "--zero 3", 0, "--freeze mlp"));
}

TEST_F(Stars, OneSitesLocalStepsAreItsOwnSteps) {
  EXPECT_TRUE(matches(1, "", 1));
  EXPECT_TRUE(matches(4, "--tp 2 --zero 3", 2));
  EXPECT_TRUE(matches(4, "--pp 2 --zero 1", 2));
}

TEST(FragmentPlans, HoldEveryValueOnceAndKeepTensorsOutOfEachOthersBlocks) {
  const star::FragmentPlan plan(
      {{"norm", {5}}, {"large", {300, 50}}, {"empty", {0, 4}}, {"small", {3, 3}}});
  std::vector<int64_t> covered(plan.tensors.size());
  for (const star::Fragment& fragment : plan.fragments) {
    for (const auto& [tensor, region, offset] : fragment.parts) {
      EXPECT_EQ(region.begin, std::exchange(covered[tensor], region.end));
      EXPECT_EQ(offset % kBlockValues, 0);
      EXPECT_EQ(fragment.has_matrices, tensor > 0);
    }
  }
  EXPECT_THAT(covered, testing::ElementsAre(5, 15000, 0, 9));
  // The last is the vectors', which is exact.
  EXPECT_THAT(plan.encoded_sizes(Wire::kBf16), testing::ElementsAre(8192, 8192, 8192, 5888, 512));
}

}  // namespace
}  // namespace farspan
