#include "optim/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace farspan {
namespace {

// fp32 sums stay accurate over runs this short; their norms are then combined in fp64.
constexpr int64_t kNormRun = 2048;
constexpr int64_t kRunsAtOnce = 256;

// The norm of each row. Values are first scaled to at most 1, or a large p would underflow.
at::Tensor scaled_norms(const at::Tensor& rows, double p) {
  const at::Tensor largest = at::linalg_vector_norm(rows, INFINITY, {1}, true).to(at::kDouble);
  if (std::isinf(p)) return largest.flatten();
  const at::Tensor scale = largest.masked_fill(largest.eq(0), 1);
  return at::linalg_vector_norm(rows / scale, p, {1}).mul_(scale.flatten());
}

void add_run_norms(const at::Tensor& values, double p, Tensors& norms) {
  const auto add = [&](const at::Tensor& rows) {
    if (rows.numel() == 0) return;
    norms.push_back(p == 2 ? at::linalg_vector_norm(rows, 2, {1}).to(at::kDouble)
                           : scaled_norms(rows, p));
  };
  const int64_t runs = values.numel() / kNormRun;
  for (const at::Tensor& rows : values.narrow(0, 0, runs * kNormRun)
                                    .view({runs, kNormRun})
                                    .split(values.is_cpu() || p != 2 ? kRunsAtOnce : runs + 1)) {
    add(rows);
  }
  add(values.slice(0, runs * kNormRun).unsqueeze(0));
}

// Joins the flat tensors that follow each other in memory, as most of a bucket's do.
Tensors join_adjacent(const Tensors& parts) {
  Tensors joined;
  std::map<const void*, size_t> ending_at;
  for (const at::Tensor& part : parts) {
    const auto before = ending_at.find(part.const_data_ptr());
    size_t index = joined.size();
    if (before != ending_at.end() && joined[before->second].is_alias_of(part)) {
      index = before->second;
      ending_at.erase(before);
      joined[index] = joined[index].as_strided({joined[index].numel() + part.numel()}, {1});
    } else {
      joined.push_back(part);
    }
    ending_at[part.const_data_ptr<float>() + part.numel()] = index;
  }
  return joined;
}

// A CPU decodes only as much at once as stays in its cache.
void add_decoded_norms(const StoredValues& values, Interval part, double p, Tensors& norms) {
  const int64_t at_once = values.data().is_cpu() ? kNormRun * kRunsAtOnce : part.length;
  for (int64_t done = 0; done < part.length; done += at_once)
    add_run_norms(values.decoded(part.start + done, std::min(at_once, part.length - done)), p,
                  norms);
}

// Of the gradients, together with other values whose `norms` are known.
double norm_with(Tensors norms, const std::vector<LocalGradient>& gradients, double p) {
  Tensors fp32_parts;
  for (const LocalGradient& gradient : gradients) {
    if (!gradient.values.defined() || !gradient.first_tp_copy) continue;
    const Interval own = even_part(gradient.values.numel(), gradient.dp_copies, gradient.dp_copy);
    const at::Tensor part = gradient.values.flatten().narrow(0, own.start, own.length);
    if (part.scalar_type() == at::kFloat && part.is_contiguous() && part.numel() > 0) {
      fp32_parts.push_back(part);
    } else {
      add_run_norms(part.to(at::kFloat), p, norms);
    }
  }
  for (const at::Tensor& values : join_adjacent(fp32_parts)) add_run_norms(values, p, norms);
  return norms.empty() ? 0 : scaled_norms(at::cat(norms).unsqueeze(0), p).item<double>();
}

}  // namespace

double local_norm(const std::vector<LocalGradient>& gradients, double p) {
  return norm_with({}, gradients, p);
}

double local_norm(const ShardedModel& model, double p) {
  Tensors norms;
  std::vector<LocalGradient> plain;
  for (const Slice& slice : model.slices()) {
    if (!slice.gradient.defined() || slice.piece.tp_replicas.first != model.mesh().tp.rank())
      continue;
    if (slice.gradient.is_plain()) {
      plain.push_back({slice.gradient.decoded(slice.counted.start, slice.counted.length)});
    } else {
      add_decoded_norms(slice.gradient, slice.counted, p, norms);
    }
  }
  return norm_with(std::move(norms), plain, p);
}

double join_norms(const std::vector<double>& norms, double p) {
  return scaled_norms(at::tensor(norms).unsqueeze(0), p).item<double>();
}

double clip_factor(double norm, double limit) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1.0;
}

}  // namespace farspan
