#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cfloat>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/cluster.h"
#include "optim/optimizer.h"

namespace farspan {

using testing::AllOf;
using testing::AssertionResult;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// Whole tensors, by name.
using Named = std::map<std::string, at::Tensor>;

// Two orders of an fp32 sum of n terms differ by at most n roundings of the largest partial sum.
// The sums of a test, end to end, have a few hundred terms.
constexpr double kReorderedSum = 512 * FLT_EPSILON;

// bf16 keeps 8 significant bits.
constexpr double kBf16Rounding = 0x1p-8;

// The most that one encoding moves a value, as a part of its block's peak (ops/codec/codec.h).
double wire_rounding(Wire wire);

// Standard normal values that depend on the seed alone.
at::Tensor noise(const Shape& shape, uint64_t seed);

// The largest magnitude; 0 of an empty tensor.
double peak_of(const at::Tensor& values);

// The norm of the difference, over that of `expected`.
double relative_error(const at::Tensor& actual, const at::Tensor& expected);

// No value is further off than `bound`. A NaN fails.
AssertionResult within(const at::Tensor& actual, const at::Tensor& expected, double bound);

// No value is further off than `tolerance` times the expected tensor's peak, plus `slack`.
AssertionResult agree(const at::Tensor& actual, const at::Tensor& expected,
                      double tolerance = kReorderedSum, double slack = 0);
AssertionResult agree(const Named& actual, const Named& expected, double tolerance = kReorderedSum,
                      double slack = 0);

template <typename Values>
AssertionResult identical(const Values& actual, const Values& expected) {
  return agree(actual, expected, 0);
}

// The flat values that `region` has of a whole tensor.
at::Tensor cut_region(const at::Tensor& whole, const Region& region);

// Copies of the parts, which outlive the rank that held them.
std::vector<StatePart> snapshot(std::vector<StatePart> parts);

// Whole tensors from every rank's parts of that role. Throws if ranks hold different copies of a
// value, so every test that uses it shows that replicas are bit-identical. A gap is NaN.
Named assemble(const std::vector<std::vector<StatePart>>& ranks,
               StateRole role = StateRole::kWeight);

}  // namespace farspan
