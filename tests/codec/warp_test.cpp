#include "ops/codec/warp.h"

#include <gtest/gtest.h>

#include "codec/host_warp.h"
#include "codec/support.h"
#include "ops/codec/plain.h"

namespace farspan::codec_test {
namespace {

// The buffers have margins, which are compared too.
template <Wire Kind>
void expect_matches_reference(const std::vector<float>& source, size_t offset) {
  const std::span<const float> values = std::span(source).subspan(offset);
  const int64_t count = std::ssize(values);
  const int64_t blocks = (count + kBlockValues - 1) / kBlockValues;
  std::vector<std::byte> expected_bytes(encoded_bytes(Kind, count) + 16, std::byte{0xA5});
  std::vector<std::byte> bytes = expected_bytes;
  auto* raw = reinterpret_cast<uint8_t*>(bytes.data());
  plain::encode(Kind, values, expected_bytes.data());
  on_each_item(blocks, [&](HostWarp& host_warp, int64_t block) {
    warp::encode_block<Kind>(host_warp, block, values.data(), count, raw);
  });
  ASSERT_EQ(bytes, expected_bytes);
  for (const bool add : {false, true}) {
    std::vector<float> expected_sums(source.size() + 8, 0.75F);
    std::vector<float> sums = expected_sums;
    (add ? plain::decode_add : plain::decode)(Kind, bytes.data(),
                                              {&expected_sums[offset], values.size()});
    on_each_item(blocks, [&](HostWarp& host_warp, int64_t block) {
      warp::decode_block<Kind>(host_warp, block, raw, &sums[offset], count, add);
    });
    ASSERT_EQ(bits_of(sums), bits_of(expected_sums));
  }
}

TEST(GpuKernels, MatchTheReferenceWhenRunOnTheCpu) {
  std::mt19937 random(3);
  std::vector<float> special(kBlockValues);
  for (const int exponent : {-140, -66, 0, 127, 1, 2}) {
    const std::vector<float> block = random_values(random, kBlockValues, exponent);
    special.insert(special.end(), block.begin(), block.end());
  }
  special[5 * kBlockValues + 9] = INFINITY;
  special.back() = NAN;
  for (const Wire wire : {Wire::kBf16, Wire::kFp8, Wire::kInt8, Wire::kInt4}) {
    SCOPED_TRACE(wire_name(wire));
    warp::with_wire(wire, [&](auto kind) {
      expect_matches_reference<decltype(kind)::value>(special, 0);
      for (const size_t count : {1, 2, 127, 131}) {
        for (const size_t offset : {0, 1})
          expect_matches_reference<decltype(kind)::value>(random_values(random, offset + count),
                                                          offset);
      }
    });
  }
}

}  // namespace
}  // namespace farspan::codec_test
