#include "sites/star/transfer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <tuple>
#include <utility>

#include "comm/collectives.h"
#include "ops/views.h"

namespace farspan::star {

std::string encode_fragment(const Fragment& fragment, Wire wire, const at::Tensor& values,
                            WireStats* stats) {
  wire = fragment.wire(wire);
  std::string bytes(encoded_bytes(wire, fragment.values), '\0');
  auto* start = reinterpret_cast<std::byte*>(bytes.data());
  farspan::encode(wire, floats_of(values), start);
  if (stats == nullptr) return bytes;
  stats->sent_bytes += std::ssize(bytes);
  if (wire != Wire::kExact) stats->add(sample_error(wire, floats_of(values), start));
  return bytes;
}

at::Tensor decode_fragment(const Fragment& fragment, Wire wire, std::string_view bytes) {
  const at::Tensor values = at::empty({fragment.values}, at::kFloat);
  decode(fragment.wire(wire), reinterpret_cast<const std::byte*>(bytes.data()), floats_of(values));
  return values;
}

SliceValues values_of(const std::vector<StatePart>& state, StateRole role) {
  SliceValues values;
  for (const StatePart& part : state) {
    if (part.role == role) values.push_back(part.values);
  }
  return values;
}

void store(const StoredValues& stored, const at::Tensor& values) {
  stored.fill([&](int64_t first, const at::Tensor& part) {
    part.copy_(values.narrow(0, first, part.numel()));
  });
}

FragmentTransfer::FragmentTransfer(FragmentPlan plan, const ShardedModel& model, Group ranks)
    : plan_(std::move(plan)), ranks_(std::move(ranks)), holdings_(plan_.tensors.size()) {
  for (const TensorFacts& tensor : plan_.tensors) numbers_.emplace(tensor.name, numbers_.size());
  using Entry = std::tuple<size_t, Shape, Shape, int64_t, int64_t, bool>;
  std::vector<Entry> mine;
  for (const Slice& slice : model.slices()) {
    if (!slice.gradient.defined()) continue;
    slices_.push_back(slice);
    const Region& region = slice.piece.region;
    mine.emplace_back(tensor_of(slice), region.corner, region.extent, region.begin, region.end,
                      model.mesh().replicate.rank() == 0 &&
                          slice.piece.tp_replicas.first == model.mesh().tp.rank());
  }
  const std::vector<std::string> all = all_gather_text(ranks_, nlohmann::json(mine).dump());
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_.rank() != 0 && ranks_.rank() != rank) continue;
    size_t slice = 0;
    for (const auto& [tensor, corner, extent, begin, end, is_first_copy] :
         nlohmann::json::parse(all[rank]).get<std::vector<Entry>>()) {
      holdings_[tensor].push_back({rank,
                                   slice++,
                                   {plan_.tensors[tensor].shape, corner, extent, begin, end},
                                   is_first_copy});
    }
  }
}

SliceValues FragmentTransfer::values(StoredValues Slice::* member) const {
  SliceValues values;
  for (const Slice& slice : slices_) values.push_back(slice.*member);
  return values;
}

std::vector<FragmentTransfer::Overlap> FragmentTransfer::overlaps(size_t fragment) const {
  std::vector<Overlap> found;
  for (const Fragment::Part& part : plan_.fragments[fragment].parts) {
    for (const Holding& holding : holdings_[part.tensor]) {
      std::vector<SharedRun> runs;
      for_each_shared_run(part.region, holding.region,
                          [&](const SharedRun& run) { runs.push_back(run); });
      if (runs.empty()) continue;
      const int64_t first = runs.front().in_second;
      const Interval in_slice{first, runs.back().in_second + runs.back().count - first};
      found.push_back({&holding, part.offset, std::move(runs), in_slice});
    }
  }
  return found;
}

at::Tensor FragmentTransfer::gather(size_t fragment, const SliceValues& values) const {
  std::vector<Overlap> sources = overlaps(fragment);
  std::erase_if(sources, [](const Overlap& source) { return !source.holding->is_first_copy; });
  Tensors parts;
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const auto& [holding, offset, runs, in_slice] : sources) {
    if (holding->rank != ranks_.rank()) {
      parts.push_back(at::empty({in_slice.length}, at::kFloat));
      incoming.push_back({parts.back(), Wire::kExact, at::kFloat, holding->rank});
    } else {
      parts.push_back(download(values[holding->slice].decoded(in_slice.start, in_slice.length)));
      if (ranks_.rank() != 0) outgoing.push_back({parts.back(), {}, {0}});
    }
  }
  if (ranks_.size() > 1) ranks_.exchange(outgoing, incoming);
  if (ranks_.rank() != 0) return {};

  const at::Tensor whole = at::zeros({plan_.fragments[fragment].values}, at::kFloat);
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto* next = parts[i].const_data_ptr<float>();
    for (const SharedRun& run : sources[i].runs) {
      std::copy_n(next, run.count, whole.data_ptr<float>() + sources[i].offset + run.in_first);
      next += run.count;
    }
  }
  return whole;
}

void FragmentTransfer::scatter(const std::function<at::Tensor(size_t)>& fragment_at,
                               const std::function<void(size_t, const at::Tensor&)>& take) const {
  Tensors filling(slices_.size());
  for (size_t fragment = 0; fragment < plan_.fragments.size(); ++fragment) {
    const at::Tensor whole = fragment_at(fragment);
    std::vector<Outgoing> outgoing;
    std::vector<Incoming> incoming;
    std::vector<size_t> filled;
    for (const auto& [holding, offset, runs, in_slice] : overlaps(fragment)) {
      at::Tensor part;
      if (holding->rank == ranks_.rank()) {
        at::Tensor& slice = filling[holding->slice];
        if (!slice.defined()) slice = at::empty({holding->region.count()}, at::kFloat);
        part = slice.narrow(0, in_slice.start, in_slice.length);
        if (in_slice.start + in_slice.length == slice.numel()) filled.push_back(holding->slice);
      } else {
        part = at::empty({in_slice.length}, at::kFloat);
        outgoing.push_back({part, {}, {holding->rank}});
      }
      if (ranks_.rank() != 0) {
        incoming.push_back({part, Wire::kExact, at::kFloat, 0});
        continue;
      }
      auto* next = part.data_ptr<float>();
      for (const SharedRun& run : runs)
        next = std::copy_n(whole.const_data_ptr<float>() + offset + run.in_first, run.count, next);
    }
    if (ranks_.size() > 1) ranks_.exchange(outgoing, incoming);
    for (const size_t slice : filled) take(slice, std::exchange(filling[slice], {}));
    ranks_.context().tick();
  }
}

}  // namespace farspan::star
