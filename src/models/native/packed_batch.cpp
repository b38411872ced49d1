#include "models/native/packed_batch.h"

#include <ATen/ATen.h>

#include "base/hash.h"
#include "runtime/device.h"

namespace farspan {

PackedBatch::PackedBatch(const ModelConfig& config, std::vector<int64_t> sample_lengths,
                         std::vector<uint64_t> sample_keys, at::TensorOptions options,
                         KvCache* past)
    : lengths(std::move(sample_lengths)), keys(std::move(sample_keys)), cache(past) {
  std::vector<int64_t> position_ids;
  std::vector<int32_t> ends{0};
  for (const int64_t length : lengths) {
    for (int64_t i = 0; i < length; ++i)
      position_ids.push_back(i + (cache != nullptr ? cache->tokens : 0));
    ends.push_back(static_cast<int32_t>(position_ids.size()));
  }
  tokens = std::ssize(position_ids);
  positions = upload(at::tensor(position_ids), options.device());
  boundaries = upload(at::tensor(ends), options.device());
  if (config.rope_frequencies.empty()) return;
  const at::Tensor angles =
      positions.view({-1, 1, 1}) * upload(at::tensor(config.rope_frequencies), options.device());
  cosines = angles.cos().mul_(config.rope_amplitude).to(options);
  sines = angles.sin().mul_(config.rope_amplitude).to(options);
}

std::vector<uint64_t> PackedBatch::streams(Interval part, uint64_t place) const {
  std::vector<uint64_t> all;
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    for (int64_t i = 0; i < lengths[sample]; ++i) all.push_back(mix(mix(keys[sample], place), i));
  }
  return {all.begin() + part.start, all.begin() + part.start + part.length};
}

}  // namespace farspan
