#include "comm/nccl_collectives.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

namespace farspan {
namespace {

// The same on every rank. Smaller parcels ride with others in one all-to-all.
bool suits_nccl(const Group& group, const Parcel& parcel) {
  constexpr int64_t kLeastValues = 1024;
  return group.has_own_collectives() && parcel.coding.wire == Wire::kExact &&
         parcel.mine.numel() >= kLeastValues &&
         std::ranges::all_of(parcel.parts, [&](const at::Tensor& part) {
           return !part.defined() || part.numel() == parcel.mine.numel();
         });
}

// All parts as one flat tensor, if they lie so in memory.
at::Tensor joined_view(const Tensors& parts) {
  const at::Tensor& first = parts.front();
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    if (!parts[i].defined() || !parts[i].is_contiguous() || !parts[i].is_alias_of(first) ||
        parts[i].storage_offset() != first.storage_offset() + i * first.numel()) {
      return {};
    }
  }
  return first.as_strided({std::ssize(parts) * first.numel()}, {1});
}

void note_use(const Group& group, const Parcel& parcel) {
  claim(parcel.mine);
  for (const at::Tensor& part : parcel.parts) {
    if (part.defined()) claim(part);
  }
  if (parcel.coding.tally)
    parcel.coding.tally->sent_bytes += (group.size() - 1) * parcel.mine.nbytes();
}

void gather_one(const Group& group, const Parcel& parcel) {
  const at::Tensor mine = parcel.mine.contiguous().view(-1);
  if (const at::Tensor view = joined_view(parcel.parts);
      view.defined() && view.dtype() == mine.dtype()) {
    group.gather_equal(view, mine);
    return;
  }
  const at::Tensor whole = mine.new_empty({group.size(), mine.numel()});
  group.gather_equal(whole.view(-1), mine);
  for (int rank = 0; rank < group.size(); ++rank) {
    const at::Tensor& part = parcel.parts[rank];
    if (part.defined()) part.copy_(whole[rank].view_as(part));
  }
}

void sum_one(const Group& group, const Parcel& parcel, Arrival arrival) {
  at::Tensor whole = joined_view(parcel.parts);
  if (!whole.defined()) {
    Tensors parts;
    for (const at::Tensor& part : parcel.parts) {
      parts.push_back(part.defined() ? part.flatten()
                                     : parcel.mine.new_zeros({parcel.mine.numel()}));
    }
    whole = at::cat(parts);
  }
  const at::Tensor sum = whole.new_empty(parcel.mine.sizes());
  group.sum_equal(sum.view(-1), whole);
  if (arrival == Arrival::kAdd) {
    parcel.mine.add_(sum);
  } else {
    parcel.mine.copy_(sum);
  }
}

}  // namespace

std::vector<Parcel> gather_on_nccl(const Group& group, const std::vector<Parcel>& parcels) {
  const c10::NoGradGuard no_grad;
  std::vector<Parcel> rest;
  for (const Parcel& parcel : parcels) {
    if (suits_nccl(group, parcel)) {
      note_use(group, parcel);
      gather_one(group, parcel);
    } else {
      rest.push_back(parcel);
    }
  }
  return rest;
}

std::vector<Parcel> sum_on_nccl(const Group& group, const std::vector<Parcel>& parcels,
                                Arrival arrival) {
  const c10::NoGradGuard no_grad;
  std::vector<Parcel> rest;
  for (const Parcel& parcel : parcels) {
    // NCCL would sum bf16 parts in bf16.
    const bool wide = std::ranges::all_of(parcel.parts, [](const at::Tensor& part) {
      return !part.defined() || part.scalar_type() == at::kFloat;
    });
    if (wide && suits_nccl(group, parcel)) {
      note_use(group, parcel);
      sum_one(group, parcel, arrival);
    } else {
      rest.push_back(parcel);
    }
  }
  return rest;
}

}  // namespace farspan
