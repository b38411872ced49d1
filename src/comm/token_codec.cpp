#include "comm/token_codec.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "comm/flat_codec.h"

namespace farspan {
namespace {

constexpr int64_t kTokensPerOutlier = 256;
constexpr float kSmallestScale = 1e-30F;
constexpr double kMostEnergy = 16;  // of one token in the signal, as a multiple of the median's

int64_t outlier_count(int64_t tokens) {
  return std::max<int64_t>(1, tokens / kTokensPerOutlier);
}

// The sizes of a message's parts in bytes, in their order.
std::vector<int64_t> part_bytes(Wire wire, int64_t tokens, int64_t features) {
  const int64_t outliers = outlier_count(tokens);
  return {4 * outliers, 4 * outliers * features,
          4 * tokens,   2 * features,
          2 * features, encoded_bytes(wire, tokens * features)};
}

// Views of those parts.
struct TokenMessage {
  TokenMessage(Wire wire, const at::Tensor& bytes, int64_t tokens, int64_t features) {
    const std::vector<at::Tensor> parts =
        bytes.split_with_sizes(part_bytes(wire, tokens, features));
    positions = parts[0].view(at::kInt);
    outliers = parts[1].view(at::kFloat).view({-1, features});
    coefficients = parts[2].view(at::kFloat).unsqueeze(1);
    centres = parts[3].view(at::kBFloat16);
    scales = parts[4].view(at::kBFloat16);
    blocks = parts[5];
  }

  at::Tensor positions;
  at::Tensor outliers;  // the largest first
  at::Tensor coefficients;
  at::Tensor centres;
  at::Tensor scales;
  at::Tensor blocks;
};

// A message of very few tokens would grow, so it is sent as it is.
bool is_sent_whole(const at::Tensor& bytes, int64_t count) {
  return bytes.numel() == encoded_bytes(Wire::kExact, count);
}

// The least-squares multiple of `direction` in each token.
at::Tensor coefficients_of(const at::Tensor& values, const at::Tensor& direction) {
  const at::Tensor peak = direction.abs().amax().clamp_min(kSmallestScale);
  const at::Tensor unit = direction / peak;  // whose square cannot overflow
  return (values.mv(unit) / unit.dot(unit).clamp_min(1) / peak).unsqueeze(1);
}

}  // namespace

int64_t encoded_token_bytes(Wire wire, int64_t tokens, int64_t features) {
  return std::min(c10::sum_integers(part_bytes(wire, tokens, features)),
                  encoded_bytes(Wire::kExact, tokens * features));
}

void encode_tokens(Wire wire, const at::Tensor& values, const at::Tensor& bytes) {
  if (is_sent_whole(bytes, values.numel())) {
    bytes.view(at::kFloat).copy_(values.flatten());
    return;
  }
  // The sender must get the same bytes on any of its threads, and only some are under autocast.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const TokenMessage message(wire, bytes, values.size(0), values.size(1));
  const at::Tensor peaks = at::maximum(values.amax(1), values.amin(1).neg_());
  const at::Tensor positions = std::get<1>(peaks.topk(message.positions.numel()));
  message.positions.copy_(positions);
  message.outliers.copy_(values.index_select(0, positions));

  const at::Tensor largest = values.index_select(0, positions.narrow(0, 0, 1))[0];
  const at::Tensor coefficients = coefficients_of(values, largest);
  message.coefficients.copy_(coefficients);
  const at::Tensor rest = values.addcmul(coefficients, largest, -1).index_fill_(0, positions, 0);
  message.centres.copy_(rest.mean(0));
  rest.sub_(message.centres.to(at::kFloat)).index_fill_(0, positions, 0);
  // With the root of its size as a channel's scale, the sum of all squared errors is least.
  message.scales.copy_(rest.abs().mean(0).sqrt_().clamp_min_(kSmallestScale));
  encode_flat(wire, rest.div_(message.scales.to(at::kFloat)), message.blocks);
}

at::Tensor decode_tokens(Wire wire, const at::Tensor& bytes, int64_t tokens, int64_t features) {
  const at::Tensor values = bytes.new_empty({tokens, features}, at::kFloat);
  if (is_sent_whole(bytes, values.numel()))
    return values.copy_(bytes.view(at::kFloat).view_as(values));
  const TokenMessage message(wire, bytes, tokens, features);
  decode_flat(wire, message.blocks, values, /*add=*/false);
  at::Tensor out = values;
  at::addcmul_out(out, message.centres.to(at::kFloat), values, message.scales.to(at::kFloat));
  values.addcmul_(message.coefficients, message.outliers[0]);
  // The positions may come from another site, and a GPU would not check them.
  return values.index_copy_(0, message.positions.to(at::kLong).clamp_(0, tokens - 1),
                            message.outliers);
}

at::Tensor relative_token_error(const at::Tensor& values, const at::Tensor& decoded) {
  const auto energy_of = [](const at::Tensor& rows) {
    return at::linalg_vector_norm(rows, 2, {1}).to(at::kDouble).square_();
  };
  const at::Tensor energy = energy_of(values);
  // Tokens that are not supervised may have no gradient at all.
  const at::Tensor median = energy.masked_fill(energy.eq(0), NAN).nanmedian();
  return energy_of(decoded - values).sum() / at::minimum(energy, median * kMostEnergy).sum();
}

}  // namespace farspan
