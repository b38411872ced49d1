#include "train/batch.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

namespace farspan {

Batch::Batch(const Job& job, int replica, const Dataset& data, std::span<const int64_t> indices)
    : replica_(replica) {
  std::vector<int64_t> lengths;
  for (const int64_t index : indices) {
    const Sample& sample = samples_.emplace_back(data.sample(index));
    input_tokens_ += lengths.emplace_back(std::ssize(sample.inputs));
    supervised_tokens_ += std::ssize(sample.targets) - std::ranges::count(sample.targets, kIgnored);
  }
  const int64_t count = std::ssize(samples_);
  const int64_t size = job.batch.micro_batch;
  if (job.parallel.is_pipelined()) {
    for (int64_t first = 0; first < count; first += size) {
      micro_batches_.push_back(samples_in({first, std::min(size, count - first)}));
    }
    std::erase(micro_batches_, std::vector<SampleInfo>());
    owners_ = job.parallel.layout.owners(std::ssize(micro_batches_));
    return;
  }
  const Layout& layout = job.parallel.layout;
  const std::vector<Interval> slots = job.batch.budget
                                          ? token_slots(layout, lengths, *job.batch.budget, replica)
                                          : layout.slots(count, size, replica);
  // A replica with no sample for an accumulation step runs one unsupervised token, so that it takes
  // part in every collective.
  samples_.push_back({{0}, {kIgnored}});
  for (const Interval slot : slots) {
    const std::vector<SampleInfo> samples = samples_in(slot);
    micro_batches_.push_back(samples.empty() ? samples_in({count, 1}) : samples);
  }
}

std::vector<SampleInfo> Batch::samples_in(Interval indices) const {
  std::vector<SampleInfo> samples;
  for (int64_t index = indices.start; index < indices.start + indices.length; ++index) {
    if (!samples_[index].inputs.empty())
      samples.push_back({index, std::ssize(samples_[index].inputs)});
  }
  return samples;
}

at::Tensor Batch::packed(int64_t micro_batch, std::vector<int32_t> Sample::* field) const {
  std::vector<int64_t> tokens;
  for (const SampleInfo& info : micro_batches_[micro_batch]) {
    const std::vector<int32_t>& own = samples_[info.index].*field;
    tokens.insert(tokens.end(), own.begin(), own.end());
  }
  return at::tensor(tokens);
}

ImageBatch Batch::images(int64_t micro_batch) const {
  ImageBatch batch;
  for (const SampleInfo& info : micro_batches_[micro_batch]) {
    batch.lengths.push_back(info.length);
    batch.samples.push_back(samples_[info.index].images);
  }
  return batch;
}

std::vector<ImageBatch> Batch::own_images() const {
  std::vector<ImageBatch> batches;
  for (int64_t micro_batch = 0; micro_batch < std::ssize(micro_batches_); ++micro_batch) {
    if (owners_.empty() || owners_[micro_batch] == replica_) batches.push_back(images(micro_batch));
  }
  return batches;
}

}  // namespace farspan
