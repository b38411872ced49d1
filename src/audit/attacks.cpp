#include "audit/attacks.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "comm/group.h"

namespace farspan {
namespace {

// The table runs tokens in random company, since a token that stands first is unlike itself
// anywhere else: most models park their attention there.
constexpr int64_t kTableRun = 16;
constexpr double kRidge = 1e-3;

// Each try runs the whole prefix again. A first token has none, so for it every token is tried.
constexpr int64_t kMostTries = 1024;
constexpr int64_t kGrowthOfTries = 4;
constexpr double kRoundingError = 1e-3;
constexpr double kMostTolerance = 0.3;

at::Tensor random_ids(int64_t vocabulary, at::IntArrayRef shape) {
  return at::randint(vocabulary, shape, at::detail::createCPUGenerator(/*seed_val=*/0), at::kLong);
}

// The activation of each token of the vocabulary.
at::Tensor run_vocabulary(FrontLayers& front, int64_t vocabulary) {
  const int64_t runs = (vocabulary + kTableRun - 1) / kTableRun;
  const at::Tensor order =
      at::randperm(runs * kTableRun, at::detail::createCPUGenerator(/*seed_val=*/1), at::kLong);
  const at::Tensor ids =
      at::cat({random_ids(vocabulary, {runs, 1}), order.remainder(vocabulary).view({runs, -1})}, 1);
  const at::Tensor activations = front.run(ids).slice(1, 1).flatten(0, 1);
  return activations.index_select(0,
                                  order.argsort().slice(0, 0, vocabulary).to(activations.device()));
}

// The matrix that makes the features of centred rows uncorrelated, and equal in variance.
at::Tensor whitening_of(const at::Tensor& rows) {
  const auto [variances, axes] = at::linalg_eigh(rows.t().mm(rows).to(at::kDouble) / rows.size(0));
  return (axes / (variances.clamp_min(0) + kRidge * variances.mean()).sqrt()).to(at::kFloat);
}

at::Tensor relative_errors(const at::Tensor& rows, const at::Tensor& seen) {
  return (rows - seen).norm(2, {-1}) / seen.norm(2, {-1});
}

}  // namespace

// The probe is a ridge regression from the activations to the whitened embedding.
Attacker::Attacker(FrontLayers& front, const at::Tensor& embedding, Encoding encoding)
    : front_(front), encoding_(encoding) {
  const at::Tensor activations = run_vocabulary(front, embedding.size(0));
  centre_ = activations.mean(0);
  const at::Tensor inputs = activations - centre_;
  const at::Tensor targets = (embedding - embedding.mean(0)).to(inputs.device());
  const at::Tensor whitening = whitening_of(inputs);
  probe_ =
      whitening.mm(inputs.mm(whitening).t().mm(targets)).mm(whitening_of(targets)) / inputs.size(0);
  table_ = features_of(activations);
}

at::Tensor Attacker::features_of(const at::Tensor& activations) const {
  const at::Tensor features = (activations - centre_).matmul(probe_);
  return features / features.norm(2, {-1}, /*keepdim=*/true).clamp_min(1e-20);
}

at::Tensor Attacker::look_up(const at::Tensor& activations) const {
  return features_of(activations).mm(table_.t()).argmax(1).cpu();
}

// The attacker finds this out on tokens of its own.
double Attacker::error_of_wire(int64_t length) const {
  const at::Tensor exact = front_.run(random_ids(table_.size(0), {1, length}))[0];
  return relative_errors(as_received(exact, encoding_), exact).median().item<double>();
}

Attacker::Match Attacker::find_next(const at::Tensor& prefix, const at::Tensor& activation,
                                    double tolerance) const {
  const at::Tensor ranked =
      table_.mv(features_of(activation)).argsort(/*dim=*/0, /*descending=*/true).cpu();
  const int64_t most = prefix.numel() == 0 ? ranked.numel() : std::min(ranked.numel(), kMostTries);
  Match best;
  for (int64_t tried = 0; tried < most && best.error > tolerance;) {
    const at::Tensor tokens =
        ranked.slice(0, tried, std::clamp<int64_t>(kGrowthOfTries * tried, 1, most));
    const at::Tensor ids = at::cat({prefix.expand({tokens.numel(), -1}), tokens.unsqueeze(1)}, 1);
    const auto [error, index] = relative_errors(front_.run(ids).select(1, -1), activation).min(0);
    if (error.item<double>() < best.error)
      best = {tokens[index.item<int64_t>()].item<int64_t>(), error.item<double>()};
    tried += tokens.numel();
  }
  return best;
}

at::Tensor Attacker::search(const at::Tensor& activations,
                            const std::function<void()>& on_token) const {
  const int64_t length = activations.size(0);
  const at::Tensor ids = at::zeros({length}, at::kLong);
  const double of_wire = 2 * error_of_wire(length);
  double tolerance = std::max(kRoundingError, of_wire);
  for (int64_t place = 0; place < length; ++place) {
    const Match match = find_next(ids.slice(0, 0, place), activations[place], tolerance);
    ids[place].fill_(match.token);
    // After a token that may be wrong, no later activation can be met exactly.
    if (match.error > tolerance)
      tolerance = std::max(tolerance, std::min(2 * match.error, kMostTolerance));
    on_token();
  }
  return ids;
}

}  // namespace farspan
