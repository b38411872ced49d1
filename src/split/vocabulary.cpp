#include "split/vocabulary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <utility>

#include "base/error.h"
#include "shard/differentiable.h"
#include "split/linear.h"

namespace farspan {
namespace {

// Enough rows for efficient products.
constexpr int64_t kLogitRows = 256;

// The tokens that are in this rank's part of the table: where they stand, and their rows there.
struct Hits {
  at::Tensor places;
  at::Tensor rows;
};

Hits find_hits(const Parameter& table, const at::Tensor& tokens,
               std::optional<int64_t> except = std::nullopt) {
  const at::Tensor rows = tokens - table.pieces().front().region.corner[0];
  at::Tensor here = rows.ge(0).logical_and_(rows.lt(table.shape()[0]));
  if (except) here.logical_and_(tokens.ne(*except));
  const at::Tensor places = here.nonzero().flatten();
  return {places, rows.index_select(0, places)};
}

// Some rows' softmax, as far as one rank can take it.
struct PartialSoftmax {
  at::Tensor places;  // of the rows, among all
  at::Tensor input;
  Hits targets;
  at::Tensor weights;     // exp(logit - this rank's largest), fp32
  at::Tensor statistics;  // [rank, 3, row]: largest logit, sum of weights, the target's logit
  Pending shared;
};

PartialSoftmax start_softmax(TensorGroup& group, const Parameter& table, const at::Tensor& hidden,
                             const at::Tensor& targets, const at::Tensor& places) {
  PartialSoftmax part{places, hidden.index_select(0, places),
                      find_hits(table, targets.index_select(0, places))};
  const at::Tensor logits = at::mm(part.input, table.value().t()).to(at::kFloat);
  const at::Tensor largest = logits.amax(1);
  const at::Tensor chosen = at::zeros(largest.sizes(), largest.options());
  chosen.index_copy_(0, part.targets.places,
                     logits.index({part.targets.places, part.targets.rows}));
  part.weights = logits.sub_(largest.unsqueeze(1)).exp_();
  part.statistics = at::empty({group.size(), 3, places.numel()}, largest.options());
  part.shared =
      group.start_share(at::stack({largest, part.weights.sum(1), chosen}), part.statistics);
  return part;
}

// Returns the rows' summed loss. With `passed` defined, also takes the gradients.
at::Tensor finish_softmax(const PartialSoftmax& part, int rank, const Parameter& table,
                          double scale, const at::Tensor& passed) {
  part.shared.wait();
  const at::Tensor largest = part.statistics.select(1, 0).amax(0);
  const at::Tensor factors = (part.statistics.select(1, 0) - largest).exp_();
  const at::Tensor total = (part.statistics.select(1, 1) * factors).sum(0);
  if (passed.defined()) {
    at::Tensor gradient = part.weights.mul_((factors[rank] / total).mul_(scale).unsqueeze(1));
    gradient.index_put_({part.targets.places, part.targets.rows},
                        gradient.index({part.targets.places, part.targets.rows}) - scale);
    gradient = gradient.to(part.input.scalar_type());
    passed.index_copy_(0, part.places, at::mm(gradient, table.value()));
    if (table.trainable()) add_weight_gradient(table.gradient(), gradient, part.input);
  }
  return (largest - part.statistics.select(1, 2).sum(0) + total.log()).sum(at::kDouble);
}

}  // namespace

at::Tensor embed(TensorGroup& group, const Parameter& table, const at::Tensor& tokens,
                 std::optional<int64_t> padding, const at::Tensor& sum) {
  const auto backward = [&group, &table, tokens, padding, sum](const Tensors&,
                                                               const Tensors& gradients) {
    const at::Tensor into = sum.defined() ? sum : table.gradient();
    group.start_gather(gradients[0], tokens.numel())
        .for_each([&](Interval part, const at::Tensor& gradient) {
          const Hits hits = find_hits(table, rows_of(tokens, part), padding);
          into.index_add_(0, hits.rows, gradient.index_select(0, hits.places).to(at::kFloat));
        });
    return Tensors{};
  };
  return differentiable({table.value()}, [&] {
    const at::Tensor& values = table.value();
    const at::Tensor output = group.sum_rows(tokens.numel(), [&](Interval part, bool) {
      const Hits hits = find_hits(table, rows_of(tokens, part));
      return at::zeros({part.length, values.size(1)}, values.options())
          .index_copy_(0, hits.places, values.index_select(0, hits.rows));
    });
    return Traced{{output}, {}, backward};
  })[0];
}

at::Tensor cross_entropy(TensorGroup& group, const Parameter& table, const at::Tensor& hidden,
                         const at::Tensor& targets, double scale) {
  const bool learning = c10::GradMode::is_enabled();
  const auto backward = [](const Tensors& saved, const Tensors& gradients) {
    if (gradients[0].item<double>() != 1) {
      throw Error("the loss took its gradients already, and cannot be scaled afterwards");
    }
    return Tensors{saved[0]};
  };
  return differentiable({hidden, table.value()}, [&] {
    const int64_t rows = targets.numel();
    const at::Tensor whole = group.start_gather(hidden, rows).wait();
    const at::Tensor passed = learning ? at::zeros(whole.sizes(), whole.options()) : at::Tensor();
    const at::Tensor supervised = targets.ge(0).nonzero().flatten();
    const at::Tensor loss = at::zeros({}, whole.options().dtype(at::kDouble));

    // One run's statistics travel under the next run's product.
    std::optional<PartialSoftmax> open;
    const auto close = [&](const std::optional<PartialSoftmax>& part) {
      if (part) loss.add_(finish_softmax(*part, group.rank(), table, scale, passed));
    };
    for (int64_t first = 0; first < supervised.numel(); first += kLogitRows) {
      const at::Tensor places = supervised.slice(0, first, first + kLogitRows);
      close(std::exchange(open, start_softmax(group, table, whole, targets, places)));
      if (group.size() == 1) close(std::exchange(open, std::nullopt));
    }
    close(open);

    Traced traced{{loss.mul_(scale)}, {}, backward};
    if (learning) {
      traced.saved = {
          group.sum_rows(rows, [&](Interval part, bool) { return rows_of(passed, part); })};
    }
    return traced;
  })[0];
}

}  // namespace farspan
