#include "models/native/cpu_attention.h"

#include <numeric>

#include "ops/autograd.h"
#include "ops/cpu/attention.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

// One head of one sample.
struct HeadTask {
  kernel::HeadShape shape;
  int64_t first_token;
  int64_t head;

  // `tensors` begins with the queries, keys, values and outputs.
  template <typename Value>
  kernel::Head<Value> views(const Tensors& tensors) const {
    const auto rows = [&](const at::Tensor& packed) {
      const int64_t index = head / (tensors[0].size(1) / packed.size(1));
      return matrix_of<Value>(packed).from(first_token, index * shape.head_dim);
    };
    return {rows(tensors[0]), rows(tensors[1]), rows(tensors[2]), rows(tensors[3])};
  }
  float* logsumexp(const at::Tensor& all) const {
    return matrix_of<float>(all)[head] + first_token;
  }
};

// Calls body(Value(), task).
template <typename Body>
void for_each_task(const at::Tensor& queries, const std::vector<int64_t>& lengths, int64_t window,
                   const Body& body) {
  std::vector<int64_t> starts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});
  const int64_t samples = std::ssize(lengths);
  // Tasks are ordered by head, so that each thread gets its share of the long samples.
  for_each_range(queries.size(1) * samples, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const HeadTask task{
          {lengths[i % samples], queries.size(2), window}, starts[i % samples], i / samples};
      with_value_type(queries, [&](auto value) { body(value, task); });
    }
  });
}

}  // namespace

at::Tensor attend_on_cpu(const at::Tensor& queries, const at::Tensor& keys,
                         const at::Tensor& values, const std::vector<int64_t>& lengths,
                         int64_t window) {
  const auto backward = [lengths, window](const Tensors& saved, const Tensors& gradients) {
    const auto new_gradient = [&] { return saved[0].new_empty(saved[0].sizes()); };
    // Query heads that share a KV head write separate gradients, which are summed afterwards, so
    // that the result does not depend on the number of threads.
    const Tensors grads{new_gradient(), new_gradient(), new_gradient(), gradients[0].contiguous()};
    for_each_task(saved[0], lengths, window, [&]<typename Value>(Value, const HeadTask& task) {
      kernel::attention_kernels<Value>().backward(
          task.shape, task.views<Value>(saved), task.logsumexp(saved[4]), task.views<Value>(grads));
    });
    const int64_t num_kv_heads = saved[1].size(1);
    const auto sum_per_kv_head = [&](const at::Tensor& per_head) {
      return num_kv_heads == per_head.size(1) ? per_head
                                              : per_head.unflatten(1, {num_kv_heads, -1}).sum(2);
    };
    return Tensors{grads[0], sum_per_kv_head(grads[1]), sum_per_kv_head(grads[2])};
  };
  return differentiable({queries, keys, values}, [&] {
    const Tensors saved{queries, keys, values, queries.new_empty(queries.sizes()),
                        queries.new_empty({queries.size(1), queries.size(0)}, at::kFloat)};
    for_each_task(queries, lengths, window, [&]<typename Value>(Value, const HeadTask& task) {
      kernel::attention_kernels<Value>().forward(task.shape, task.views<Value>(saved),
                                                 task.logsumexp(saved[4]));
    });
    return ForwardResult{{saved[3]}, saved, backward};
  })[0];
}

}  // namespace farspan
