#include "split/linear.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <optional>
#include <utility>

#include "shard/differentiable.h"

namespace farspan {
namespace {

Tensors operands(const Linear& linear, const at::Tensor& input) {
  Tensors tensors{input, linear.weight->value()};
  if (linear.bias) tensors.push_back(linear.bias->value());
  return tensors;
}

at::Tensor project(const at::Tensor& input, const at::Tensor& weight, const Parameter* bias,
                   at::Tensor output) {
  return bias != nullptr ? at::addmm_out(output, bias->value(), input, weight.t())
                         : at::mm_out(output, input, weight.t());
}

void add_bias_gradient(const Linear& linear, const at::Tensor& gradient) {
  if (linear.bias && linear.bias->trainable()) {
    linear.bias->gradient().add_(gradient.sum(0, false, at::kFloat));
  }
}

// A column linear's whole input, gathered a second time for its weight's gradient.
class SecondGather {
 public:
  // Autograd owns the shard, and frees it after backward.
  SecondGather(TensorGroup& group, const at::Tensor& shard, int64_t rows)
      : group_(group), shard_(shard.getIntrusivePtr()), rows_(rows) {}

  void start(const at::Tensor& shard) {
    if (!arriving_) arriving_ = group_.start_gather(shard, rows_);
  }
  void start_early() {
    if (auto shard = shard_.lock()) start(at::Tensor(std::move(shard)));
  }
  at::Tensor take() { return std::exchange(arriving_, std::nullopt).value_or(Gathering()).wait(); }

 private:
  TensorGroup& group_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> shard_;
  int64_t rows_;
  std::optional<Gathering> arriving_;
};

}  // namespace

void add_weight_gradient(const at::Tensor& sum, const at::Tensor& gradient,
                         const at::Tensor& input) {
  if (gradient.scalar_type() == at::kFloat) {
    sum.addmm_(gradient.t(), input);
  } else {
    // ATen's CPU products cannot add narrow operands into a wide result.
    sum.add_(at::mm(gradient.t(), input));
  }
}

at::Tensor column_linear(TensorGroup& group, const Linear& linear, const at::Tensor& shard,
                         int64_t rows) {
  const bool learns = linear.weight->trainable() && c10::GradMode::is_enabled();
  std::shared_ptr<SecondGather> again;
  if (learns && group.size() > 1 && !group.settings().keep_inputs) {
    again = std::make_shared<SecondGather>(group, shard, rows);
    if (group.settings().overlap) group.early_gather = [again] { again->start_early(); };
  }

  const auto backward = [&group, &linear, again, rows, learns, passes_on = shard.requires_grad()](
                            const Tensors& saved, const Tensors& gradients) {
    const at::Tensor& weight = saved[0];
    const at::Tensor& gradient = gradients[0];
    if (again) again->start(saved[1]);
    const auto learn = [&] {
      add_bias_gradient(linear, gradient);
      if (!learns) return;
      add_weight_gradient(linear.weight->gradient(), gradient, again ? again->take() : saved[1]);
    };
    if (!passes_on) {
      learn();
      return Tensors{};
    }
    const auto term = [&](Interval part, bool) { return at::mm(rows_of(gradient, part), weight); };
    return Tensors{group.sum_rows(rows, term, learn)};
  };

  return differentiable(operands(linear, shard), [&] {
    const at::Tensor& weight = linear.weight->value();
    const Gathering input = group.start_gather(shard, rows);
    const at::Tensor output = at::empty({rows, weight.size(0)}, shard.options());
    input.for_each([&](Interval part, const at::Tensor& values) {
      project(values, weight, linear.bias.get(), rows_of(output, part));
    });
    Tensors saved{weight};
    if (learns) saved.push_back(again ? shard : input.wait());
    return Traced{{output}, saved, backward};
  })[0];
}

at::Tensor row_linear(TensorGroup& group, const Linear& linear, const at::Tensor& input) {
  const int64_t rows = input.size(0);
  const bool learns = linear.weight->trainable();
  const auto backward = [&group, &linear, rows, learns,
                         early_gather = std::exchange(group.early_gather, nullptr)](
                            const Tensors& saved, const Tensors& gradients) {
    const at::Tensor& weight = saved[0];
    const Gathering gradient = group.start_gather(gradients[0], rows);
    if (early_gather) early_gather();
    add_bias_gradient(linear, gradients[0]);
    const at::Tensor passed = at::empty({rows, weight.size(1)}, weight.options());
    gradient.for_each([&](Interval part, const at::Tensor& values) {
      at::Tensor out = rows_of(passed, part);
      at::mm_out(out, values, weight);
      if (learns) add_weight_gradient(linear.weight->gradient(), values, rows_of(saved[1], part));
    });
    return Tensors{passed};
  };

  return differentiable(operands(linear, input), [&] {
    const at::Tensor& weight = linear.weight->value();
    const at::Tensor output = group.sum_rows(rows, [&](Interval part, bool own) {
      return project(rows_of(input, part), weight, own ? linear.bias.get() : nullptr,
                     at::empty({part.length, weight.size(0)}, input.options()));
    });
    Tensors saved{weight};
    if (learns) saved.push_back(input);
    return Traced{{output}, saved, backward};
  })[0];
}

}  // namespace farspan
