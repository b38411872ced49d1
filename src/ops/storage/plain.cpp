#include "ops/storage/scalar_lanes.h"
#include "ops/storage/storage.h"

namespace farspan::storage::plain {
namespace {

struct OneThread {
  int lane = 0;
  static uint32_t shuffle_xor(uint32_t bits, int /*distance*/) { return bits; }
};

template <typename Task>
void run_blocks(const Task& task, int64_t first, int64_t end) {
  const one_by_one::BlockBody<Task, 1> body{task};
  OneThread thread;
  for (int64_t block = first; block < end; ++block) body(thread, block);
}

}  // namespace

void run(const Decoding& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

void run(const Encoding& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

void run(const Update& task, int64_t first, int64_t end) {
  run_blocks(task, first, end);
}

}  // namespace farspan::storage::plain
