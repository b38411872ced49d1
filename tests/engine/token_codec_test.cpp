#include "comm/token_codec.h"

#include <cstring>

#include "comm/packing.h"
#include "engine/support.h"
#include "ops/codec/plain.h"
#include "ops/codec/scalar.h"

namespace farspan {
namespace {

constexpr int64_t kTokenFeatures = 192;  // so that blocks span tokens

// As a pretrained model has them: channels of unequal size and offset, and a huge first token in
// each sample. Those are nearly parallel.
at::Tensor hidden_states(int64_t tokens, int64_t sample_length) {
  const at::Tensor sizes = noise({kTokenFeatures}, 1).mul(0.5).exp();
  at::Tensor values = noise({tokens, kTokenFeatures}, 2) * sizes + 3 * noise({kTokenFeatures}, 3);
  const at::Tensor sink = 3000 * noise({kTokenFeatures}, 4).pow(3);
  for (int64_t token = 5; token < tokens; token += sample_length)
    values[token] += sink * (1 + 0.3 * std::sin(token));
  return values;
}

at::Tensor token_bytes(Wire wire, const at::Tensor& values) {
  const at::Tensor bytes =
      at::zeros({encoded_token_bytes(wire, values.size(0), values.size(1))}, at::kByte);
  encode_tokens(wire, values, bytes);
  return bytes;
}

double token_error(const at::Tensor& values, Encoding encoding) {
  return relative_token_error(values, as_received(values, encoding)).sqrt().item<double>();
}

// The decoder that docs/protocol.md describes, value by value.
at::Tensor decode_tokens_plainly(Wire wire, const at::Tensor& message, int64_t tokens) {
  const auto* next = static_cast<const std::byte*>(message.const_data_ptr());
  const auto take = [&]<typename Item>(Item /*kind*/, int64_t count) {
    std::vector<Item> items(count);
    std::memcpy(items.data(), next, count * sizeof(Item));
    next += count * sizeof(Item);
    return items;
  };
  const int64_t count = std::max<int64_t>(1, tokens / 256);
  const std::vector<int32_t> positions = take(int32_t{}, count);
  const std::vector<float> outliers = take(float{}, count * kTokenFeatures);
  const std::vector<float> coefficients = take(float{}, tokens);
  const std::vector<uint16_t> centres = take(uint16_t{}, kTokenFeatures);
  const std::vector<uint16_t> scales = take(uint16_t{}, kTokenFeatures);
  std::vector<float> values(tokens * kTokenFeatures);
  plain::decode(wire, next, values);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t channel = i % kTokenFeatures;
    values[i] = scalar::Bf16::value(centres[channel]) +
                scalar::Bf16::value(scales[channel]) * values[i] +
                coefficients[i / kTokenFeatures] * outliers[channel];
  }
  for (int64_t i = 0; i < count * kTokenFeatures; ++i)
    values[positions[i / kTokenFeatures] * kTokenFeatures + i % kTokenFeatures] = outliers[i];
  return at::tensor(values).view({tokens, kTokenFeatures});
}

using TokenWire = testing::TestWithParam<Wire>;

INSTANTIATE_TEST_SUITE_P(, TokenWire, testing::Values(Wire::kFp8, Wire::kInt8, Wire::kInt4),
                         [](const auto& test) { return std::string(wire_name(test.param)); });

TEST_P(TokenWire, HasTheBytesThatTheProtocolDescribes) {
  for (const int64_t tokens : {7, 255, 777}) {
    const at::Tensor bytes = token_bytes(GetParam(), hidden_states(tokens, 100));
    const at::Tensor expected = decode_tokens_plainly(GetParam(), bytes, tokens);
    EXPECT_TRUE(decode_tokens(GetParam(), bytes, tokens, kTokenFeatures)
                    .allclose(expected, 4 * FLT_EPSILON, 1e-4));
  }
}

TEST_P(TokenWire, IsAsPreciseWithAnyNumberOfOutliersAsBlocksAreOnPlainNoise) {
  const double on_noise = token_error(noise({512, kTokenFeatures}, 0), GetParam());
  for (const int64_t sample_length : {512, 128, 8}) {
    const at::Tensor values = hidden_states(512, sample_length);
    EXPECT_LT(token_error(values, {GetParam(), true}), on_noise) << sample_length;
    // Plain blocks lose everything here, and the measure shows it.
    EXPECT_GT(token_error(values, GetParam()), 1) << sample_length;
  }
}

TEST_P(TokenWire, SendsTheLargestTokensExactlyWhereverTheyAre) {
  const at::Tensor values = noise({512, kTokenFeatures}, 0);
  values[77][3] = -5000;
  values[511][100] = 900;
  const at::Tensor received = as_received(values, {GetParam(), true});
  EXPECT_TRUE(identical(received[77], values[77]));
  EXPECT_TRUE(identical(received[511], values[511]));
  EXPECT_FALSE(identical(received[0], values[0]));
}

TEST_P(TokenWire, KeepsZerosAndNansAndTheSizeOfAnyValue) {
  const Encoding encoding{GetParam(), true};
  const at::Tensor zeros = at::zeros({40, kTokenFeatures});
  EXPECT_TRUE(identical(as_received(zeros, encoding), zeros));
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor values = noise({40, kTokenFeatures}, 0);
    values[9][9] = poison;
    EXPECT_FALSE(all_finite(as_received(values, encoding)[9][9]));
  }
  for (const double size : {1e-25, 1e25}) {
    const at::Tensor values = noise({40, kTokenFeatures}, 0);
    const at::Tensor received = as_received(values * size, encoding) / size;
    EXPECT_LT(((received - values).norm() / values.norm()).item<double>(), 0.13) << size;
  }
}

TEST_P(TokenWire, SendsVeryFewTokensExactlyAndNeverMoreThanFp32) {
  for (const Shape& shape : {Shape{0, 8}, {1, kTokenFeatures}, {2, 1, 8}, {50, 1}, {9}}) {
    const at::Tensor values = noise(shape, 0);
    EXPECT_EQ(payload_bytes({GetParam(), true}, at::kFloat, shape), 4 * values.numel());
    EXPECT_TRUE(identical(as_received(values, {GetParam(), true}), values));
  }
}

TEST_P(TokenWire, DecodesAnyBytesWithinItsTensor) {
  const int64_t count = encoded_token_bytes(GetParam(), 600, kTokenFeatures);
  for (const int fill : {0x7F, 0x80, 0xFF}) {
    const at::Tensor bytes = at::full({count}, fill, at::kByte);
    EXPECT_EQ(decode_tokens(GetParam(), bytes, 600, kTokenFeatures).size(0), 600);
  }
}

TEST(TokenWires, Int4TakesAtMost4Point6BitsFrom256TokensOf384) {
  for (const int64_t tokens : {256, 300, 511, 512, 4096})
    EXPECT_LE(8.0 * encoded_token_bytes(Wire::kInt4, tokens, 384) / (tokens * 384), 4.6) << tokens;
}

TEST(TokenWires, TheErrorLeavesOutTokensWithoutAGradient) {
  const at::Tensor values = noise({100, kTokenFeatures}, 0);
  values.narrow(0, 0, 90).zero_();
  EXPECT_NEAR(relative_token_error(values, values * 1.1).item<double>(), 0.01, 1e-6);
}

}  // namespace
}  // namespace farspan
