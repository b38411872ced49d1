#include "parallel/token_slots.h"

#include <gmock/gmock.h>

namespace farspan {
namespace {

// The number of samples in each slot, which must follow each other from `first`.
std::vector<int64_t> sizes_of(const std::vector<Interval>& slots, int64_t first = 0) {
  std::vector<int64_t> sizes;
  for (const Interval slot : slots) {
    EXPECT_TRUE(slot.length == 0 || slot.start == first);
    first += sizes.emplace_back(slot.length);
  }
  return sizes;
}

using testing::ElementsAre;

TEST(TokenSlots, ShortSamplesShareOneAndSlotsAreEven) {
  EXPECT_THAT(sizes_of(token_slots({}, std::vector<int64_t>(20, 5), {100}, 0)), ElementsAre(20));
  EXPECT_THAT(sizes_of(token_slots({}, std::vector<int64_t>(22, 5), {100}, 0)),
              ElementsAre(11, 11));
}

TEST(TokenSlots, PaddingCountsWhereTheModelPads) {
  const std::vector<int64_t> lengths{1, 1, 50, 1, 1};
  EXPECT_THAT(sizes_of(token_slots({}, lengths, {100}, 0)), ElementsAre(5));
  EXPECT_THAT(sizes_of(token_slots({}, lengths, {100, true}, 0)), ElementsAre(2, 1, 2));
}

TEST(TokenSlots, EveryReplicaGetsAsManyAndAnOverlongSampleItsOwn) {
  const std::vector<int64_t> lengths{90, 150, 90, 1, 2, 3, 7};
  const Layout layout{.ranks = 3, .shares = {3, 3, 1}};
  EXPECT_THAT(sizes_of(token_slots(layout, lengths, {100}, 0)), ElementsAre(1, 1, 1));
  EXPECT_THAT(sizes_of(token_slots(layout, lengths, {100}, 1), 3), ElementsAre(1, 1, 1));
  EXPECT_THAT(sizes_of(token_slots(layout, lengths, {100}, 2), 6), ElementsAre(1, 0, 0));
  EXPECT_THAT(sizes_of(token_slots(layout, {}, {100}, 1)), ElementsAre(0));
}

}  // namespace
}  // namespace farspan
