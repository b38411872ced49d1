#include "engine/support.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>

#include <cmath>

namespace farspan {

double wire_rounding(Wire wire) {
  const std::map<Wire, double> bounds = {
      {Wire::kExact, 0}, {Wire::kBf16, 0x1p-8}, {Wire::kFp8, 0x1p-4}, {Wire::kInt8, 1.0 / 254}};
  return bounds.at(wire) + 2 * FLT_EPSILON;
}

at::Tensor noise(const Shape& shape, uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed));
}

double peak_of(const at::Tensor& values) {
  return values.numel() == 0 ? 0 : values.abs().max().item<double>();
}

double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor precise = expected.to(at::kDouble);
  return ((actual.to(at::kDouble) - precise).norm() / precise.norm()).item<double>();
}

AssertionResult within(const at::Tensor& actual, const at::Tensor& expected, double bound) {
  if (!actual.defined()) return testing::AssertionFailure() << "there is no tensor";
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure()
           << fmt::format("the shape is {}, not {}", actual.sizes().vec(), expected.sizes().vec());
  }
  const double error = peak_of(actual.to(at::kDouble) - expected.to(at::kDouble));
  if (error <= bound) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << fmt::format("off by {:.3g}, where the bound is {:.3g} and the peak {:.3g}", error,
                        bound, peak_of(expected));
}

AssertionResult agree(const at::Tensor& actual, const at::Tensor& expected, double tolerance,
                      double slack) {
  return within(actual, expected, tolerance * peak_of(expected) + slack);
}

AssertionResult agree(const Named& actual, const Named& expected, double tolerance, double slack) {
  std::string faults = expected.empty() ? "nothing is expected" : "";
  for (const auto& [name, values] : actual) {
    if (!expected.contains(name)) faults += fmt::format("\n{}: not expected", name);
  }
  for (const auto& [name, values] : expected) {
    const AssertionResult result =
        agree(actual.contains(name) ? actual.at(name) : at::Tensor(), values, tolerance, slack);
    if (!result) faults += fmt::format("\n{}: {}", name, result.message());
  }
  return faults.empty() ? testing::AssertionSuccess() : testing::AssertionFailure() << faults;
}

at::Tensor cut_region(const at::Tensor& whole, const Region& region) {
  at::Tensor box = whole;
  for (int64_t d = 0; d < whole.dim(); ++d) box = box.narrow(d, region.corner[d], region.extent[d]);
  return box.flatten().slice(0, region.begin, region.end);
}

std::vector<StatePart> snapshot(std::vector<StatePart> parts) {
  for (StatePart& part : parts)
    part.values = part.values.decoded().to(c10::kCPU, at::kFloat, false, /*copy=*/true);
  return parts;
}

Named assemble(const std::vector<std::vector<StatePart>>& ranks, StateRole role) {
  Named wholes;
  for (const std::vector<StatePart>& parts : ranks) {
    for (const StatePart& part : parts) {
      if (part.role != role) continue;
      const Shape& shape = part.piece.region.shape;
      at::Tensor& whole = wholes[part.piece.name];
      if (!whole.defined()) whole = at::full(shape, NAN, at::kFloat);
      const at::Tensor places =
          cut_region(at::arange(whole.numel()).view(shape), part.piece.region);
      const at::Tensor& values = part.values.tensor();
      const at::Tensor earlier = whole.take(places);
      if (!(earlier.isnan() | earlier.eq(values)).all().item<bool>()) {
        throw Error("the ranks hold different copies of {}", part.piece.name);
      }
      whole.put_(places, values);
    }
  }
  return wholes;
}

}  // namespace farspan
