#include "frontends/cli/speed.h"

#include <ATen/ops/ones.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "comm/collectives.h"
#include "frontends/cli/job_inputs.h"
#include "ops/matmul.h"

namespace farspan {

// The mean over some time counts, and not the best try, so that a machine with other work is slow.
double measure_flops(c10::Device device, at::ScalarType dtype) {
  constexpr std::chrono::duration<double> kMeasuredTime{0.5};
  const int64_t side = device.is_cpu() ? 1024 : 8192;
  const at::Tensor values = at::ones({side, side}, at::dtype(dtype).device(device));
  const at::Tensor sum = values.to(at::kFloat, false, /*copy=*/true);
  const auto run = [&] {
    matmul_into(sum, matmul_new(matmul_new(values, values.t()), values).t(), values, /*add=*/true);
    sum[0][0].item<float>();
  };
  run();
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double> spent{};
  double flops = 0;
  for (; spent < kMeasuredTime; spent = std::chrono::steady_clock::now() - start) {
    run();
    flops += 6.0 * side * side * side;
  }
  return flops / spent.count();
}

Options with_measured_speeds(Options options, const Mesh& mesh, Console& console) {
  if (mesh.world.size() == 1) return options;
  mesh.context.enter("measure the ranks' speeds");
  // Ranks that disagree about the flag are refused later, by name.
  if (std::ranges::min(all_gather_numbers(mesh.world, {options.shares.is_auto ? 1.0 : 0.0}))[0] ==
      0)
    return options;
  const double own = measure_flops(mesh.context.device(), compute_dtype(options)) / 1e9;
  for (const std::vector<double>& theirs : all_gather_numbers(mesh.world, {own}))
    options.rank_speeds.push_back(theirs[0]);
  console.say(
      fmt::format("{:<8}{:.0f} GFLOP/s, by rank", "speed", fmt::join(options.rank_speeds, ", ")));
  return options;
}

}  // namespace farspan
