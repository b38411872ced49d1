#include "ops/threads.h"

#include <ATen/Parallel.h>

#include <mutex>
#include <set>
#include <thread>

#include "engine/support.h"
#include "models/native/cpu_attention.h"
#include "models/native/pointwise.h"
#include "ops/matmul.h"

namespace farspan::threads_test {
namespace {

constexpr int kThreads = 3;

class Threads : public testing::Test {
 protected:
  void TearDown() override { at::set_num_threads(1); }

  static void expect_the_bits_of_one_thread(const std::function<Tensors()>& compute) {
    at::set_num_threads(1);
    const Tensors expected = compute();
    at::set_num_threads(kThreads);
    const Tensors actual = compute();
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(identical(actual[i], expected[i])) << "result " << i;
  }

  // Compares the output and the gradient of each input, in fp32 and in bf16.
  static void expect_the_bits_of_one_thread(
      const std::vector<Shape>& shapes, const std::function<at::Tensor(const Tensors&)>& forward) {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      expect_the_bits_of_one_thread([&] {
        Tensors inputs;
        for (const Shape& shape : shapes)
          inputs.push_back(noise(shape, inputs.size()).to(dtype).requires_grad_());
        Tensors results{forward(inputs)};
        results[0].backward(noise(results[0].sizes().vec(), 9).to(dtype));
        for (const at::Tensor& input : inputs) results.push_back(input.grad());
        results[0] = results[0].detach();
        return results;
      });
    }
  }
};

TEST_F(Threads, EachTakesWholeGrainsAndNoIndexIsMissedOrRepeated) {
  at::set_num_threads(kThreads);
  constexpr int64_t kGrain = 8;
  for (const auto& [count, wanted] : {std::pair{0, 0}, {1, 1}, {8, 1}, {9, 2}, {100, kThreads}}) {
    std::mutex mutex;
    std::set<std::thread::id> threads;
    std::vector<int> visits(count);
    for_each_range(count, kGrain, [&](int64_t begin, int64_t end) {
      const std::scoped_lock lock(mutex);
      threads.insert(std::this_thread::get_id());
      EXPECT_EQ(begin % kGrain, 0);
      for (int64_t i = begin; i < end; ++i) ++visits.at(i);
    });
    EXPECT_THAT(visits, Each(1)) << count;
    EXPECT_EQ(std::ssize(threads), wanted) << count;
  }
}

TEST_F(Threads, AnErrorOnAnotherThreadReachesTheCaller) {
  at::set_num_threads(kThreads);
  const auto fail_at_the_end = [](int64_t /*begin*/, int64_t end) {
    if (end == 100) throw std::out_of_range("the end");
  };
  EXPECT_THROW(for_each_range(100, 1, fail_at_the_end), std::out_of_range);
}

TEST_F(Threads, DoNotChangeNormsSwigluOrAttention) {
  expect_the_bits_of_one_thread({{205, 37}, {37}},
                                [](const Tensors& in) { return rms_norm(in[0], in[1], 0.01); });
  expect_the_bits_of_one_thread({{205, 74}}, [](const Tensors& in) { return swiglu(in[0]); });
  expect_the_bits_of_one_thread({{150, 4, 16}, {150, 2, 16}, {150, 2, 16}}, [](const Tensors& in) {
    return attend_on_cpu(in[0], in[1], in[2], {97, 3, 50}, /*window=*/0);
  });
}

TEST_F(Threads, DoNotChangeAdamW) {
  constexpr int64_t kValues = 100'003;
  expect_the_bits_of_one_thread([] {
    const UpdatedTensor tensor{noise({kValues}, 1), noise({kValues}, 2), noise({kValues}, 3),
                               noise({kValues}, 4).square(), at::zeros({kValues}, at::kBFloat16)};
    apply_update({}, {.learning_rate = 0.01}, {tensor});
    return Tensors{tensor.weights, tensor.first_moment, tensor.second_moment, tensor.copy};
  });
}

TEST_F(Threads, ShareTheBlocksOfABf16Gradient) {
  at::set_num_threads(kThreads);
  const at::Tensor gradient = noise({600, 200}, 1).to(at::kBFloat16);
  const at::Tensor input = noise({600, 1100}, 2).to(at::kBFloat16);
  const at::Tensor sum = at::zeros({200, 1100});
  matmul_into(sum, gradient.t(), input, /*add=*/true);
  EXPECT_TRUE(agree(sum, gradient.to(at::kDouble).t().mm(input.to(at::kDouble))));
}

}  // namespace
}  // namespace farspan::threads_test
