#include "optim/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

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

}  // namespace

double local_norm(const std::vector<LocalGradient>& gradients, double p) {
  Tensors norms;
  for (const LocalGradient& gradient : gradients) {
    if (!gradient.values.defined() || !gradient.first_tp_copy) continue;
    const Interval part = even_part(gradient.values.numel(), gradient.dp_copies, gradient.dp_copy);
    add_run_norms(gradient.values.flatten().narrow(0, part.start, part.length).to(at::kFloat), p,
                  norms);
  }
  return norms.empty() ? 0 : scaled_norms(at::cat(norms).unsqueeze(0), p).item<double>();
}

double local_norm(const ShardedModel& model, double p) {
  const Mesh& mesh = model.mesh();
  std::vector<LocalGradient> gradients;
  for (const Slice& slice : model.slices())
    gradients.push_back({slice.counted, slice.piece.tp_replicas.first == mesh.tp.rank()});
  // A GPU may still be waiting for other ranks' collectives, which is no stall of this rank's.
  std::optional<Activity::Waiting> waiting;
  if (!mesh.context.device().is_cpu()) waiting.emplace(*mesh.context.activity());
  return local_norm(gradients, p);
}

double join_norms(const std::vector<double>& norms, double p) {
  return scaled_norms(at::tensor(norms).unsqueeze(0), p).item<double>();
}

double clip_factor(double norm, double limit) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1.0;
}

}  // namespace farspan
