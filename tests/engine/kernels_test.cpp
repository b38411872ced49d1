#include <hwy/targets.h>

#include "base/hash.h"
#include "codec/host_warp.h"
#include "engine/support.h"
#include "format/support.h"
#include "models/native/attention.h"
#include "models/native/dropout.h"
#include "models/native/pointwise.h"
#include "ops/codec/codec.h"
#include "ops/cuda/warp_kernels.h"
#include "ops/kernel_check.h"
#include "ops/matmul.h"

// The fused kernels on every SIMD target, in fp32 and bf16, against ATen in fp64.
namespace farspan {
namespace {

class EveryKernelTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  using Function = std::function<at::Tensor(const Tensors&)>;

  // The inputs are bf16 values, so that every dtype starts from the same ones.
  static void expect_agreement(const Tensors& inputs, const Function& fused,
                               const Function& reference) {
    const auto results_in = [&](at::ScalarType dtype) {
      Tensors leaves;
      for (const at::Tensor& input : inputs)
        leaves.push_back(input.to(at::kBFloat16).to(dtype).requires_grad_());
      const at::Tensor output = (dtype == at::kDouble ? reference : fused)(leaves);
      output.backward(noise(output.sizes().vec(), 9).to(at::kBFloat16).to(dtype));
      Named results{{"output", output.detach()}};
      for (size_t i = 0; i < leaves.size(); ++i) results[std::to_string(i)] = leaves[i].grad();
      return results;
    };
    const Named expected = results_in(at::kDouble);
    EXPECT_TRUE(agree(results_in(at::kFloat), expected));
    EXPECT_TRUE(agree(results_in(at::kBFloat16), expected, 4 * kBf16Rounding));
  }
};

INSTANTIATE_TEST_SUITE_P(, EveryKernelTarget, testing::ValuesIn(simd::targets()),
                         [](const auto& test) { return std::string(hwy::TargetName(test.param)); });

TEST_P(EveryKernelTarget, RmsNormAndSwigluAtAnySize) {
  for (const int64_t size : {3, 16, 37}) {
    expect_agreement(
        {noise({70, size}, 1), noise({size}, 2)},
        [](const Tensors& in) { return rms_norm(in[0], in[1], 0.01); },
        [](const Tensors& in) {
          return in[0] * (in[0].square().mean(1, true) + 0.01).rsqrt() * in[1];
        });
    for (const double scale : {1, 100}) {
      expect_agreement(
          {scale * noise({5, 2 * size}, 3)}, [](const Tensors& in) { return swiglu(in[0]); },
          [](const Tensors& in) { return at::silu(in[0].chunk(2, 1)[0]) * in[0].chunk(2, 1)[1]; });
    }
  }
}

TEST_P(EveryKernelTarget, AttentionWithRope) {
  ModelConfig config;
  for (int i = 0; i < 19; ++i) config.rope_frequencies.push_back(1.0F / static_cast<float>(i + 1));
  const auto attention = [&](const Tensors& in) {
    const Tensors parts = in[0].chunk(3, 1);
    return attend(parts[0], parts[1], parts[2], PackedBatch(config, {4, 3}, {}, in[0].options()), 0,
                  {});
  };
  expect_agreement({noise({7, 6, 38}, 4)}, attention, attention);
}

TEST_P(EveryKernelTarget, GroupedQueryAttentionAtAnyLengthHeadDimAndWindow) {
  for (const int64_t window : {0, 1, 7, 32, 50}) {
    const auto attention = [&](const Tensors& in) {
      const Tensors parts = in[0].split_with_sizes({4, 2, 2}, 1);
      const PackedBatch packing({}, {1, 32, 33, 131}, {}, in[0].options());
      return attend(parts[0], parts[1], parts[2], packing, 0, {.window = window});
    };
    for (const int64_t size : {5, 64}) {
      // At the larger scale, most probabilities are flushed to zero.
      for (const double scale : {1, 4})
        expect_agreement({scale * noise({197, 8, size}, 4)}, attention, attention);
    }
  }
}

TEST_P(EveryKernelTarget, AttentionPropagatesNanCausallyAndNotToTheNextCall) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor finite = noise({40, 1, 8}, 4).to(dtype);
    const auto attention = [&](const at::Tensor& keys) {
      return attend(finite, keys, finite, PackedBatch({}, {40}, {}, finite.options()), 0, {});
    };
    const at::Tensor before = attention(finite);
    const at::Tensor with_nan = finite.clone();
    with_nan[35][0][2] = NAN;
    const at::Tensor result = attention(with_nan);
    EXPECT_TRUE(result.slice(0, 0, 35).equal(before.slice(0, 0, 35)));
    EXPECT_TRUE(result.slice(0, 35).isnan().all().item<bool>());
    EXPECT_TRUE(attention(finite).equal(before));
  }
}

// The twins are checked against autograd by the tests above, and by those of the loss.
void expect_like_their_twins(const Kernels& kernels) {
  EXPECT_THAT(wrong_fused_kernels(kernels, c10::kCPU), testing::IsEmpty());
  const Kernels twins;
  for (const int64_t size : {1, 16, 37, 300}) {
    for (const float special : {NAN, INFINITY, -INFINITY}) {
      const at::Tensor logits = (30 * noise({2, size}, 5)).to(at::kBFloat16);
      logits[1][size / 3] = special;
      const at::Tensor sums = at::empty({3, 2});
      twins.softmax_sums(logits, at::zeros({2}, at::kLong), sums);
      EXPECT_TRUE(sums[1][1].isnan().item<bool>()) << size << " " << special;
      kernels.softmax_sums(logits, at::zeros({2}, at::kLong), sums.zero_());
      EXPECT_TRUE(agree(sums[0][0] + sums[1][0].log(), logits[0].to(at::kDouble).logsumexp(0)));
      EXPECT_TRUE(sums[1][1].isnan().item<bool>()) << size << " " << special;
    }
  }
}

TEST_P(EveryKernelTarget, CodecsAndFusedKernelsMatchTheirTwins) {
  EXPECT_THAT(wrong_codecs(Kernels::on(c10::kCPU), c10::kCPU), testing::IsEmpty());
  EXPECT_THAT(wrong_storage_kernels(Kernels::on(c10::kCPU), c10::kCPU), testing::IsEmpty());
  expect_like_their_twins(Kernels::on(c10::kCPU));
}

struct HostLauncher {
  template <typename Body>
  static void run(const at::Tensor& /*like*/, int64_t warps, const Body& body) {
    codec_test::on_each_item(warps, body);
  }
};

TEST(CudaKernels, TheirBodiesMatchTheTwinsWhenThreadsStandInForAWarp) {
  EXPECT_THAT(wrong_storage_kernels(WarpKernels<HostLauncher>(), c10::kCPU), testing::IsEmpty());
  expect_like_their_twins(WarpKernels<HostLauncher>());
}

TEST(CudaKernels, AWrongOneIsNamed) {
  struct ForgetsTheSign : Kernels {
    void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines,
              float /*sign*/, const at::Tensor& out) const override {
      Kernels::rope(heads, cosines, sines, 1, out);
    }
  };
  EXPECT_THAT(wrong_fused_kernels(ForgetsTheSign(), c10::kCPU), testing::Contains("RoPE in fp32"));
}

TEST(CudaKernels, WhereTheyCannotRunOnlyWhatNeedsThemIsRefused) {
  const Kernels& kernels = Kernels::on({c10::kCUDA, 0});
  if (kernels.why_plain().empty()) GTEST_SKIP() << "they run on this machine";
  EXPECT_THAT(kernels.why_plain(), HasSubstr("install"));
  EXPECT_NO_THROW(kernels.check_wire(Wire::kBf16));
  EXPECT_THAT(refusal_of([&] { kernels.check_wire(Wire::kFp8); }), HasSubstr(kernels.why_plain()));
  EXPECT_THAT(refusal_of([&] { kernels.check_storage(); }), HasSubstr(kernels.why_plain()));
}

TEST_P(EveryKernelTarget, ValuesAreStoredInTheSameBytesAsWithoutSimd) {
  using enum StorageFormat;
  const at::Tensor values = noise({1003}, 1).pow(3);
  const auto bytes_in = [&](StorageFormat format) {
    const StoredValues stored = StoredValues::zeros(format, values.numel(), c10::kCPU);
    stored.assign(format == kFourthRoot8 ? values.square() : values);
    return stored.bytes();
  };
  for (const StorageFormat format : {kCorrectedBf16, kSquareRoot8, kFourthRoot8, kInt8, kNf4}) {
    hwy::SetSupportedTargetsForTest(0);
    hwy::SetSupportedTargetsForTest(simd::targets().back());
    const at::Tensor expected = bytes_in(format);
    hwy::SetSupportedTargetsForTest(GetParam());
    EXPECT_TRUE(bytes_in(format).equal(expected)) << static_cast<int>(format);
  }
}

TEST_P(EveryKernelTarget, AdamWMatchesAtenAndWritesTheCast) {
  const OptimizerSpec spec{.weight_decay = 0.1};
  const auto zeros = [] { return at::zeros({1003}); };
  const UpdatedTensor ours{noise({1003}, 1), {}, zeros(), zeros(), zeros().to(at::kBFloat16), true};
  const Tensors theirs{ours.weights.clone(), zeros(), zeros()};
  for (int64_t update = 1; update <= 3; ++update) {
    UpdatedTensor tensor = ours;
    tensor.gradient = noise({1003}, update);
    at::_fused_adamw_(theirs[0], 0.25 * tensor.gradient, theirs[1], theirs[2], {},
                      at::full({}, static_cast<float>(update)), 0.01, spec.beta1, spec.beta2, 0.1,
                      spec.epsilon, false, false);
    apply_update(spec, {0.01, 0.25, update}, {tensor});
  }
  EXPECT_TRUE(agree(ours.weights, theirs[0], 4 * FLT_EPSILON));
  EXPECT_TRUE(agree(ours.second_moment, theirs[2], 4 * FLT_EPSILON));
  EXPECT_TRUE(identical(ours.copy, ours.weights.to(at::kBFloat16)));
}

TEST_P(EveryKernelTarget, ABf16GradientIsAddedWithoutRoundingItsProduct) {
  for (const auto& [tokens, outputs, inputs] :
       {std::array<int64_t, 3>{1, 1, 1}, {0, 3, 2}, {33, 97, 65}, {300, 20, 1100}, {513, 200, 7}}) {
    const at::Tensor gradient = noise({tokens, outputs + 2}, 1).to(at::kBFloat16).slice(1, 2);
    const at::Tensor input = noise({tokens, inputs}, 2).to(at::kBFloat16);
    const at::Tensor sum = noise({outputs, inputs}, 3);
    const at::Tensor expected = gradient.to(at::kDouble).t().mm(input.to(at::kDouble)) + sum;
    matmul_into(sum, gradient.t(), input, /*add=*/true);
    EXPECT_TRUE(agree(sum, expected)) << tokens;
  }
}

TEST_P(EveryKernelTarget, ABf16ProductIsRoundedOnce) {
  const at::Tensor left = noise({40, 300}, 1).to(at::kBFloat16);
  const at::Tensor right = noise({70, 300}, 2).to(at::kBFloat16).t();
  const at::Tensor product = matmul_new(left, right);
  EXPECT_EQ(product.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(agree(product, left.to(at::kDouble).mm(right.to(at::kDouble)), kBf16Rounding));
}

TEST(Matmul, IsCorrectForLargeStridedOperandsAndOverwritesNans) {
  const at::Tensor matrix = noise({300, 500}, 6);
  for (const at::Tensor& left :
       {matrix.narrow(1, 3, 300), matrix.narrow(1, 0, 300).contiguous().t()}) {
    for (const at::Tensor& right : {matrix, noise({500, 300}, 7).t()}) {
      const at::Tensor expected = left.to(at::kDouble).mm(right.to(at::kDouble));
      const at::Tensor out = at::full({300, 500}, NAN);
      matmul_into(out, left, right);
      EXPECT_TRUE(agree(out, expected));
      matmul_into(out, left, right, /*add=*/true);
      EXPECT_TRUE(agree(out, 2 * expected));
    }
  }
}

TEST(Dropout, GpuPathDrawsTheSameBitsAsTheCpuPath) {
  const std::vector<int64_t> keys{0, -1, static_cast<int64_t>(mix(1, 2)), INT64_MIN};
  const at::Tensor draws = dropout_draws(at::tensor(keys), 50);
  for (int64_t key = 0; key < std::ssize(keys); ++key) {
    for (int64_t i = 0; i < 50; ++i)
      EXPECT_EQ(draws[key][i].item<int64_t>(), mix(keys[key], i) >> 32);
  }
}

}  // namespace
}  // namespace farspan
