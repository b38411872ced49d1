#include "ops/stored_values.h"

#include <bit>

#include "engine/support.h"

// The storage formats and the update of compact state, against fp64.
namespace farspan::stored_values_test {
namespace {

using enum StorageFormat;

StoredValues stored_as(StorageFormat format, const at::Tensor& values) {
  const StoredValues stored = StoredValues::zeros(format, values.numel(), at::kFloat);
  stored.assign(values);
  return stored;
}

CompactTensor compact_state(const at::Tensor& weights) {
  const at::Tensor zeros = at::zeros_like(weights);
  return {stored_as(kCorrectedBf16, weights), stored_as(kFp8, zeros),
          stored_as(kSquareRoot8, zeros), stored_as(kFourthRoot8, zeros), /*decays=*/true};
}

// A block at each magnitude that a run may meet, and a partial one.
at::Tensor at_every_magnitude() {
  const at::Tensor magnitudes = at::arange(-60, 40).to(at::kFloat).exp2().unsqueeze(1);
  return (noise({100, kBlockValues}, 1).pow(3) * magnitudes).flatten().slice(0, 0, -3);
}

TEST(StoredValues, ACorrectedWeightHas16BitsAndItsBf16IsTheNearest) {
  const at::Tensor values = at_every_magnitude();
  const StoredValues stored = stored_as(kCorrectedBf16, values);
  const at::Tensor ones = at::ones_like(values);
  EXPECT_TRUE(within(stored.decoded() / values, ones, 0x1p-16 + FLT_EPSILON));
  EXPECT_TRUE(within(stored.data() / stored.decoded(), ones, kBf16Rounding));
  const at::Tensor bf16 = values.to(at::kBFloat16).to(at::kFloat);
  EXPECT_TRUE(identical(stored_as(kCorrectedBf16, bf16).decoded(), bf16));
}

TEST(StoredValues, AGradientIsWhatTheFp8WireWouldDeliver) {
  const at::Tensor values = at_every_magnitude();
  EXPECT_TRUE(identical(stored_as(kFp8, values).decoded(), as_received(values, Wire::kFp8)));
}

TEST(StoredValues, MomentsBesideAnOutlierKeepTheirSize) {
  const at::Tensor roots = at::logspace(0, -3, kBlockValues);
  const at::Tensor ones = at::ones_like(roots);
  // At a thousandth of the largest, the codes are 4 and 8.
  EXPECT_TRUE(within(stored_as(kSquareRoot8, -roots).decoded() / -roots, ones, 1.0 / 4));
  EXPECT_TRUE(
      within(stored_as(kFourthRoot8, roots.square()).decoded().sqrt() / roots, ones, 1.0 / 8));

  const at::Tensor second = stored_as(kFourthRoot8, at::tensor({1.0F, 1e-30F, 0.0F})).decoded();
  EXPECT_TRUE(identical(second.sign(), at::tensor({1.0F, 1.0F, 0.0F})));
}

TEST(StoredValues, DecodedValuesGoBackIntoTheSameBits) {
  for (const StorageFormat format : {kCorrectedBf16, kFp8, kSquareRoot8, kFourthRoot8}) {
    for (const double scale : {1.0, 1e-10}) {
      const at::Tensor values = at_every_magnitude() * scale;
      const StoredValues stored =
          stored_as(format, format == kFourthRoot8 ? values.square() : values);
      const at::Tensor decoded =
          StoredValues::from_bytes(format, stored.count(), stored.bytes()).decoded();
      EXPECT_TRUE(stored_as(format, decoded).decoded().equal(stored.decoded()))
          << static_cast<int>(format);
      EXPECT_TRUE(stored.decoded(131, 300).equal(decoded.narrow(0, 131, 300)));
    }
  }
}

TEST(StoredValues, WhatIsNotFiniteStaysSo) {
  const auto nan_of_cuda = std::bit_cast<float>(0x7FFF'FFFF);
  for (const StorageFormat format : {kCorrectedBf16, kFp8, kSquareRoot8, kFourthRoot8}) {
    EXPECT_TRUE(stored_as(format, at::ones({200})).is_finite());
    for (const float value : {INFINITY, nan_of_cuda}) {
      for (const int64_t place : {3, 199}) {
        const at::Tensor values = at::ones({200});
        values.data_ptr<float>()[place] = value;
        EXPECT_FALSE(stored_as(format, values).is_finite()) << static_cast<int>(format);
      }
    }
  }
}

TEST(StoredValues, ALargeTensorIsFilledAPartAtATime) {
  const at::Tensor values = noise({(1 << 22) + 1000}, 1);
  const StoredValues stored = StoredValues::zeros(kInt8, values.numel(), at::kFloat);
  stored.fill([&](int64_t first, const at::Tensor& part) {
    EXPECT_LT(part.numel(), values.numel());
    part.copy_(values.narrow(0, first, part.numel()));
  });
  EXPECT_TRUE(stored.bytes().equal(stored_as(kInt8, values).bytes()));
}

TEST(StoredValues, FrozenWeightsHaveTheirSizeAndLessErrorThanPlainNf4) {
  const at::Tensor values = noise({1024, 64}, 1);
  const at::Tensor levels = at::tensor(at::ArrayRef<float>(nf4_table(), kNf4Levels));
  const at::Tensor absmax = values.abs().amax(1, true);
  const at::Tensor codes = ((values / absmax).unsqueeze(2) - levels).abs().argmin(2);
  const double plain_error = relative_error(levels.take(codes) * absmax, values);

  const StoredValues nf4 = stored_as(kNf4, values.flatten());
  EXPECT_LE(nf4.nbytes(), 0.57 * values.numel());
  EXPECT_LT(relative_error(nf4.decoded(), values.flatten()), 0.9 * plain_error);

  const at::Tensor groups = values.view({-1, kGroupValues});
  const at::Tensor errors = stored_as(kInt8, values.flatten()).decoded().view_as(groups) - groups;
  EXPECT_LE(peak_of(errors / groups.abs().amax(1, true)), (1 + kBf16Rounding) / 254);

  for (const StorageFormat format : {kInt8, kNf4})
    EXPECT_TRUE(identical(stored_as(format, at::zeros({200})).decoded(), at::zeros({200})));
}

TEST(CompactState, AdamWFollowsFp64AlsoBesideOutliers) {
  constexpr int64_t kCount = 1003;
  const OptimizerSpec spec{.weight_decay = 0.1};
  const at::Tensor start = 0.1 * noise({kCount}, 0);
  const CompactTensor state = compact_state(start);
  const at::Tensor sizes = at::ones({kCount});
  sizes.slice(0, 0, kCount, 50).fill_(100);
  const at::Tensor drift = noise({kCount}, 1);

  at::Tensor weights = start.to(at::kDouble);
  at::Tensor first = at::zeros_like(weights);
  at::Tensor second = at::zeros_like(weights);
  for (int64_t update = 1; update <= 300; ++update) {
    const at::Tensor gradient = (noise({kCount}, 1 + update) + 0.3 * drift) * sizes;
    state.gradient.assign(gradient);
    apply_compact_update(spec, {1e-3, 0.25, update}, state);
    first = first.lerp(0.25 * gradient.to(at::kDouble), 1 - spec.beta1);
    second = second.lerp((0.25 * gradient.to(at::kDouble)).square(), 1 - spec.beta2);
    const at::Tensor root = (second / (1 - std::pow(spec.beta2, update))).sqrt() + spec.epsilon;
    weights = weights * (1 - 1e-4) - 1e-3 / (1 - std::pow(spec.beta1, update)) * first / root;
  }
  const at::Tensor change = state.master.decoded() - start;
  EXPECT_LT(relative_error(change, weights - start), 0.25);
  // The errors are noise, and no bias.
  const at::Tensor along = (change * (weights - start)).sum() / (weights - start).square().sum();
  EXPECT_NEAR(along.item<double>(), 1, 0.03);
}

TEST(CompactState, AnUpdateFarBelowTheLastBitStillMovesTheWeight) {
  constexpr double kRate = 0x1p-20;  // a 4096th of bf16's step, and a 16th of the correction's
  constexpr int64_t kUpdates = 8192;
  CompactTensor state = compact_state(at::full({256}, 0.75F));
  state.first_moment = state.second_moment = {};
  state.gradient.assign(at::ones({256}));
  for (int64_t update = 1; update <= kUpdates; ++update)
    apply_compact_update({OptimizerSpec::Kind::kSgd}, {kRate, 1, update}, state);
  const at::Tensor moved = (0.75 - state.master.decoded()) / (kUpdates * kRate);
  EXPECT_NEAR(moved.mean().item<double>(), 1, 0.01);
  EXPECT_TRUE(within(moved, at::ones({256}), 0.2));
  EXPECT_TRUE(state.master.data().lt(0.75).all().item<bool>());
}

TEST(CompactState, ASecondMomentDecaysByLessThanACodePerStep) {
  // One value of each block keeps its scale at 1.
  const at::Tensor gradient = at::zeros({64, kBlockValues});
  gradient.select(1, 0).fill_(1);
  for (const double code : {255, 6}) {
    const double start = std::pow(code / 255, 4);
    const CompactTensor state = compact_state(at::zeros({gradient.numel()}));
    state.second_moment.assign(gradient.clamp_min(start).flatten());
    state.gradient.assign(gradient.flatten());
    for (int64_t update = 1; update <= 1000; ++update)
      apply_compact_update({}, {0, 1, update}, state);
    const at::Tensor others = state.second_moment.decoded().view_as(gradient).slice(1, 1);
    // Rounding keeps the mean of the fourth root.
    EXPECT_NEAR((others / start).pow(0.25).mean().item<double>(), std::pow(0.999, 250), 0.03)
        << code;
  }
}

}  // namespace
}  // namespace farspan::stored_values_test
