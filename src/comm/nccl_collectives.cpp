#include "comm/nccl_collectives.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

namespace farspan {
namespace {

// Smaller tensors are better batched into one all-to-all.
constexpr int64_t kMinValues = 8192;

bool suits_nccl(const Group& group, const CodecSpec& codec, const at::Tensor& values) {
  return group.is_nccl_backed() && codec.wire == Wire::kExact && values.numel() >= kMinValues;
}

// Gives the same answer on every rank.
bool can_use_nccl(const Group& group, const CollectiveArg& arg) {
  return suits_nccl(group, arg.codec, arg.mine) &&
         std::ranges::all_of(arg.parts, [&](const at::Tensor& part) {
           return !part.defined() || part.numel() == arg.mine.numel();
         });
}

// A flat view of all parts if they are adjacent in memory, and otherwise an undefined tensor.
at::Tensor contiguous_view(const Tensors& parts) {
  const at::Tensor& first = parts.front();
  for (int64_t i = 0; i < std::ssize(parts); ++i) {
    if (!parts[i].defined() || !parts[i].is_contiguous() || !parts[i].is_alias_of(first) ||
        parts[i].storage_offset() != first.storage_offset() + i * first.numel()) {
      return {};
    }
  }
  return first.as_strided({std::ssize(parts) * first.numel()}, {1});
}

void record_use(const Group& group, const CollectiveArg& arg) {
  record_stream(arg.mine);
  for (const at::Tensor& part : arg.parts) {
    if (part.defined()) record_stream(part);
  }
  if (arg.codec.stats) arg.codec.stats->sent_bytes += (group.size() - 1) * arg.mine.nbytes();
}

}  // namespace

bool try_all_gather_on_nccl(const Group& group, const CollectiveArg& arg) {
  if (!can_use_nccl(group, arg)) return false;
  const c10::NoGradGuard no_grad;
  record_use(group, arg);
  const at::Tensor mine = arg.mine.contiguous().view(-1);
  if (const at::Tensor view = contiguous_view(arg.parts);
      view.defined() && view.dtype() == mine.dtype()) {
    group.nccl_all_gather(view, mine);
    return true;
  }
  const at::Tensor full = mine.new_empty({group.size(), mine.numel()});
  group.nccl_all_gather(full.view(-1), mine);
  for (int rank = 0; rank < group.size(); ++rank) {
    const at::Tensor& part = arg.parts[rank];
    if (part.defined()) part.copy_(full[rank].view_as(part));
  }
  return true;
}

bool try_reduce_scatter_on_nccl(const Group& group, const CollectiveArg& arg, AccumulateMode mode) {
  // NCCL would sum bf16 parts in bf16.
  const bool all_fp32 = std::ranges::all_of(arg.parts, [](const at::Tensor& part) {
    return !part.defined() || part.scalar_type() == at::kFloat;
  });
  if (!all_fp32 || !can_use_nccl(group, arg)) return false;
  const c10::NoGradGuard no_grad;
  record_use(group, arg);
  at::Tensor full = contiguous_view(arg.parts);
  if (!full.defined()) {
    Tensors parts;
    for (const at::Tensor& part : arg.parts) {
      parts.push_back(part.defined() ? part.flatten() : arg.mine.new_zeros({arg.mine.numel()}));
    }
    full = at::cat(parts);
  }
  const at::Tensor sum = full.new_empty(arg.mine.sizes());
  group.nccl_reduce_scatter(sum.view(-1), full);
  if (mode == AccumulateMode::kAdd) {
    arg.mine.add_(sum);
  } else {
    arg.mine.copy_(sum);
  }
  return true;
}

bool try_all_reduce_on_nccl(const Group& group, const AllReduceArg& arg) {
  if (!suits_nccl(group, arg.codec, arg.values)) return false;
  record_stream(arg.values);
  if (arg.codec.stats)
    arg.codec.stats->sent_bytes += 2 * (group.size() - 1) * arg.values.nbytes() / group.size();
  group.nccl_all_reduce(arg.values);
  return true;
}

}  // namespace farspan
