#include "sites/star/central_model.h"

#include <ATen/ops/zeros_like.h>

#include "optim/norm.h"

namespace farspan::star {
namespace {

// A checkpoint has the outer momentum under a name of its own, so that it is never taken for
// Adam's.
constexpr const char* kOuterPrefix = "outer/";

}  // namespace

CentralModel::CentralModel(const std::vector<TensorFacts>& tensors, const CentralSpec& spec,
                           const Mesh& mesh)
    : spec_(spec),
      model_(make_units(tensors), {.order_check = OrderCheck::kOncePerStep}, mesh),
      optimizer_(model_, spec.outer ? OptimizerSpec{OptimizerSpec::Kind::kSgd} : spec.optimizer),
      transfer_(FragmentPlan(tensors), model_, mesh.world) {
  for (const StateRole role :
       {StateRole::kWeight, StateRole::kFirstMoment, StateRole::kSecondMoment}) {
    SliceValues values = values_of(optimizer_.state(), role);
    if (!values.empty()) roles_.push_back(std::move(values));
  }
  if (!spec.outer) return;
  for (const Slice& slice : transfer_.slices())
    momentum_.emplace_back(at::zeros_like(slice.master.tensor()));
}

std::vector<Unit> CentralModel::make_units(const std::vector<TensorFacts>& tensors) {
  std::vector<Unit> units;
  units.reserve(tensors.size());
  for (const auto& [name, shape] : tensors)
    units.push_back({name, {&parameters_.emplace_back(name, shape)}});
  return units;
}

std::vector<StatePart> CentralModel::state() const {
  std::vector<StatePart> parts = optimizer_.state();
  for (size_t i = 0; i < momentum_.size(); ++i) {
    Piece piece = transfer_.slices()[i].piece;
    piece.name.insert(0, kOuterPrefix);
    parts.push_back({piece, StateRole::kFirstMoment, momentum_[i]});
  }
  return parts;
}

uint8_t CentralModel::roles_for_sites() const {
  return static_cast<uint8_t>(roles_.size());
}

std::string CentralModel::encode_state(size_t role, size_t fragment) const {
  return encode_fragment(plan().fragments[fragment], Wire::kExact,
                         transfer_.gather(fragment, roles_.at(role)));
}

// With the mean change d and the momentum m, Nesterov's step is rate * (d + beta * (beta * m + d)).
std::string CentralModel::encode_sum(size_t fragment, const at::Tensor& mean) const {
  at::Tensor sum = mean;
  if (spec_.outer) {
    const auto [rate, beta] = *spec_.outer;
    sum = transfer_.gather(fragment, momentum_)
              .mul_(rate * beta * beta)
              .add_(mean, rate * (1 + beta));
  }
  return encode_fragment(plan().fragments[fragment], spec_.wire, sum);
}

double CentralModel::load(const RoundSum& sum) {
  transfer_.scatter(
      [&](size_t index) {
        return decode_fragment(plan().fragments[index], spec_.wire, sum.fragments[index]);
      },
      [&](size_t index, const at::Tensor& values) {
        const Slice& slice = transfer_.slices()[index];
        slice.gradient.tensor().copy_(values);
        slice.uses.fill_(sum.used[transfer_.tensor_of(slice)] ? 1 : 0);
      });
  return norm_ = local_norm(model_, spec_.norm_type);
}

void CentralModel::apply(double learning_rate, int64_t update) {
  if (!spec_.outer) {
    optimizer_.step({learning_rate, clip_factor(norm_, spec_.clip), update});
    return;
  }
  // The new momentum, beta * m + d, is found from the step as it was rounded. The sum alone then
  // suffices to repeat a round.
  const auto [rate, beta] = *spec_.outer;
  for (size_t i = 0; i < momentum_.size(); ++i) {
    const Slice& slice = transfer_.slices()[i];
    slice.master.tensor().add_(slice.gradient.tensor());
    momentum_[i]
        .tensor()
        .mul_(beta / (1 + beta))
        .add_(slice.gradient.tensor(), 1 / (rate * (1 + beta)));
  }
}

}  // namespace farspan::star
