#include "parallel/tensor/vocabulary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <utility>

#include "ops/autograd.h"
#include "ops/kernels.h"
#include "ops/matmul.h"

namespace farspan {
namespace {

// The tokens that are in this rank's part of the vocabulary: their positions, and their weight
// rows.
struct LocalTokens {
  at::Tensor positions;
  at::Tensor rows;
};

// Each token's row of the weight, or -1 if this rank does not have it. Token ids stay on the CPU,
// so that counting them never syncs a GPU.
at::Tensor local_rows(const Parameter& weight, const at::Tensor& tokens) {
  const at::Tensor rows = tokens - weight.pieces().front().region.corner[0];
  return rows.masked_fill_(rows.ge(weight.shape()[0]), -1).clamp_min_(-1);
}

LocalTokens find_local(const Parameter& weight, const at::Tensor& tokens, c10::Device device,
                       std::optional<int64_t> except = std::nullopt) {
  const at::Tensor rows = local_rows(weight, tokens);
  const at::Tensor here = rows.ge(0);
  if (except) here.logical_and_(tokens.ne(*except));
  const at::Tensor positions = here.nonzero().flatten();
  return {upload(positions, device), upload(rows.index_select(0, positions), device)};
}

// The softmax of some tokens, over this rank's part of the vocabulary.
struct PartialSoftmax {
  at::Tensor positions;  // of the tokens, in the micro-batch
  at::Tensor targets;    // each token's row of the weight, or -1 if another rank has it
  at::Tensor input;
  at::Tensor logits;
  at::Tensor sums;  // by rank; see Kernels::softmax_sums()
  Work shared;
};

PartialSoftmax start_softmax(TensorParallelGroup& group, const Parameter& weight,
                             const at::Tensor& hidden, const at::Tensor& targets,
                             const at::Tensor& positions) {
  const at::Tensor rows = local_rows(weight, targets.index_select(0, positions));
  PartialSoftmax part{upload(positions, hidden.device()), upload(rows, hidden.device())};
  part.input = hidden.index_select(0, part.positions);
  part.logits = matmul_new(part.input, weight.value().t());
  const at::Tensor own = hidden.new_empty({3, positions.numel()}, at::kFloat);
  Kernels::on(hidden.device()).softmax_sums(part.logits, part.targets, own);
  part.sums = own.new_empty({group.size(), 3, positions.numel()});
  part.shared = group.start_all_gather_exact(own, part.sums);
  return part;
}

// Returns the tokens' summed loss. If `hidden_gradient` is defined, it also computes the gradients.
at::Tensor finish_softmax(const PartialSoftmax& part, const Parameter& weight, double scale,
                          const at::Tensor& hidden_gradient) {
  part.shared.wait();
  const at::Tensor largest = part.sums.select(1, 0).amax(0);
  const at::Tensor factors = (part.sums.select(1, 0) - largest).exp_();
  const at::Tensor total = (part.sums.select(1, 1) * factors).sum(0);
  if (hidden_gradient.defined()) {
    const at::Tensor& gradient = part.logits;
    Kernels::on(gradient.device())
        .logit_gradients(gradient, part.targets, largest, total.reciprocal().mul_(scale),
                         static_cast<float>(scale));
    hidden_gradient.index_copy_(0, part.positions, matmul_new(gradient, weight.value()));
    if (weight.trainable()) matmul_into(weight.gradient(), gradient.t(), part.input, /*add=*/true);
  }
  return (largest - part.sums.select(1, 2).sum(0) + total.log()).sum(at::kDouble);
}

}  // namespace

at::Tensor embed(TensorParallelGroup& group, const Parameter& weight, const at::Tensor& tokens,
                 std::optional<int64_t> padding) {
  const auto backward = [&group, &weight, tokens, padding](const Tensors&,
                                                           const Tensors& gradients) {
    const at::Tensor into = weight.gradient();
    group.start_gather(gradients[0], tokens.numel())
        .for_each([&](Interval part, const at::Tensor& gradient) {
          const LocalTokens local =
              find_local(weight, token_slice(tokens, part), into.device(), padding);
          into.index_add_(0, local.rows, gradient.index_select(0, local.positions).to(at::kFloat));
        });
    return Tensors{};
  };
  return differentiable({weight.value()}, [&] {
    const at::Tensor& values = weight.value();
    const at::Tensor output = group.reduce_scatter(tokens.numel(), [&](Interval part, bool) {
      const LocalTokens local = find_local(weight, token_slice(tokens, part), values.device());
      return at::zeros({part.length, values.size(1)}, values.options())
          .index_copy_(0, local.positions, values.index_select(0, local.rows));
    });
    return ForwardResult{{output}, {}, backward};
  })[0];
}

at::Tensor cross_entropy(TensorParallelGroup& group, const Parameter& weight,
                         const at::Tensor& hidden, const at::Tensor& targets, double scale) {
  const bool learning = c10::GradMode::is_enabled();
  const auto backward = [](const Tensors& saved, const Tensors& gradients) {
    // A GPU checks this when it gets there, so that the thread need not wait.
    at::_assert_async(gradients[0].eq(1),
                      "the loss took its gradients already, and cannot be scaled afterwards");
    return Tensors{saved[0]};
  };
  return differentiable({hidden, weight.value()}, [&] {
    const int64_t rows = targets.numel();
    const at::Tensor whole = group.start_gather(hidden, rows).wait();
    const at::Tensor hidden_gradient =
        learning ? at::zeros(whole.sizes(), whole.options()) : at::Tensor();
    const at::Tensor supervised = targets.ge(0).nonzero().flatten();
    const at::Tensor loss = at::zeros({}, whole.options().dtype(at::kDouble));

    // The all-gather of one chunk's statistics overlaps with the next chunk's matmul.
    std::optional<PartialSoftmax> open;
    const auto close = [&](const std::optional<PartialSoftmax>& part) {
      if (part) loss.add_(finish_softmax(*part, weight, scale, hidden_gradient));
    };
    const int64_t chunk_tokens = group.settings().logit_tokens;
    for (int64_t first = 0; first < supervised.numel(); first += chunk_tokens) {
      const at::Tensor positions = supervised.slice(0, first, first + chunk_tokens);
      close(std::exchange(open, start_softmax(group, weight, whole, targets, positions)));
      if (group.size() == 1) close(std::exchange(open, std::nullopt));
    }
    close(open);

    ForwardResult traced{{loss.mul_(scale)}, {}, backward};
    if (learning) {
      traced.saved = {group.reduce_scatter(
          rows, [&](Interval part, bool) { return token_slice(hidden_gradient, part); })};
    }
    return traced;
  })[0];
}

}  // namespace farspan
