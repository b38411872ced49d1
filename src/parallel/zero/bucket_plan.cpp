#include "parallel/zero/bucket_plan.h"

#include <numeric>

namespace farspan {

std::vector<std::vector<BucketMember>> plan_buckets(const std::vector<std::vector<int64_t>>& bytes,
                                                    int64_t limit, bool join_units,
                                                    bool split_units) {
  std::vector<std::vector<BucketMember>> buckets;
  int64_t filled = 0;
  for (int unit = static_cast<int>(bytes.size()) - 1; unit >= 0; --unit) {
    const std::vector<int64_t>& sizes = bytes[unit];
    const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
    bool open = !buckets.empty() && join_units && filled + total <= limit;
    for (size_t i = sizes.size(); i-- > 0;) {
      if (!open || (split_units && filled + sizes[i] > limit)) {
        buckets.emplace_back();
        filled = 0;
        open = true;
      }
      buckets.back().push_back({unit, i});
      filled += sizes[i];
    }
  }
  return buckets;
}

}  // namespace farspan
