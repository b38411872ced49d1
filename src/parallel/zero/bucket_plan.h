#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace farspan {

struct BucketMember {
  int unit;
  size_t parameter;
  bool operator==(const BucketMember&) const = default;
};

// Packs parameters into buckets of at most `limit` bytes, last unit first; a larger parameter is
// alone in its bucket. `bytes` is by unit and parameter. A bucket takes in another unit only if
// `join_units` and all of it fits, since a bucket cannot leave before its last unit is done.
// Without `split_units`, a larger unit is alone in its bucket too.
std::vector<std::vector<BucketMember>> plan_buckets(const std::vector<std::vector<int64_t>>& bytes,
                                                    int64_t limit, bool join_units,
                                                    bool split_units);

}  // namespace farspan
