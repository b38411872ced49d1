#include "ops/threads.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "ops/storage/format.h"

namespace farspan {

// TensorIterator::for_each is compiled into libtorch, so it does use ATen's threads. It is given a
// tensor with one byte for each grain, and a byte's offset says which grain a thread has reached.
void for_each_range(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (count <= grain || at::get_num_threads() == 1) {
    if (count > 0) body(0, count);
    return;
  }
  const at::Tensor grains = at::empty({at::ceil_div(count, grain)}, at::kByte);
  const auto* start = static_cast<const char*>(grains.const_data_ptr());
  at::TensorIteratorConfig().add_const_input(grains).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
        const int64_t first = data[0] - start;
        body(first * grain, std::min(count, (first + size) * grain));
      },
      /*grain_size=*/1);
}

void for_each_block_range(int64_t values, c10::function_ref<void(int64_t, int64_t)> body) {
  for_each_range(blocks_for(values), 128, body);
}

}  // namespace farspan
