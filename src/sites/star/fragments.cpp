#include "sites/star/fragments.h"

#include <algorithm>
#include <utility>

namespace farspan::star {
namespace {

// These are part of the protocol. The last fragment's way up and down again overlaps with nothing,
// so there are many.
constexpr int64_t kUsualFragments = 64;
constexpr int64_t kLeastFragmentValues = 1 << 12;
constexpr int64_t kMostFragmentValues = 1 << 20;

int64_t in_whole_blocks(int64_t values) {
  return (values + kBlockValues - 1) / kBlockValues * kBlockValues;
}

}  // namespace

FragmentPlan::FragmentPlan(std::vector<TensorFacts> trained) : tensors(std::move(trained)) {
  int64_t total = 0;
  for (const TensorFacts& tensor : tensors) total += numel(tensor.shape);
  const int64_t capacity = std::clamp(in_whole_blocks(total / kUsualFragments),
                                      kLeastFragmentValues, kMostFragmentValues);
  for (const bool matrices : {true, false}) {
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const Region whole = Region::whole(tensors[tensor].shape);
      if ((whole.shape.size() >= 2) != matrices) continue;
      for (int64_t done = 0; done < whole.count();) {
        if (fragments.empty() || fragments.back().values == capacity ||
            fragments.back().has_matrices != matrices)
          fragments.push_back({.has_matrices = matrices});
        Fragment& fragment = fragments.back();
        const int64_t count = std::min(whole.count() - done, capacity - fragment.values);
        fragment.parts.push_back({tensor, whole.part(done, count), fragment.values});
        fragment.values += in_whole_blocks(count);
        done += count;
      }
    }
  }
}

std::vector<int64_t> FragmentPlan::encoded_sizes(Wire wire) const {
  std::vector<int64_t> sizes;
  sizes.reserve(fragments.size());
  for (const Fragment& fragment : fragments)
    sizes.push_back(encoded_bytes(fragment.wire(wire), fragment.values));
  return sizes;
}

}  // namespace farspan::star
