#pragma once

#include <functional>
#include <utility>

namespace farspan {

// One of the threads of a CommWorker, as the transfers that it makes see it; see Note [Lanes].
class Lane {
 public:
  // The calling thread's. A thread that belongs to no worker has lane 0.
  static Lane& current() {
    thread_local Lane lane;
    return lane;
  }

  // Keeps this lane's messages apart from those of the others.
  int tag() const { return tag_; }

  // Lets the worker's next task begin. Only a task's first call has an effect.
  void pass_turn() {
    if (pass_turn_) std::exchange(pass_turn_, nullptr)();
  }

  // For the worker, before each task.
  void take_turn(int tag, std::function<void()> pass_turn) {
    tag_ = tag;
    pass_turn_ = std::move(pass_turn);
  }

 private:
  int tag_ = 0;
  std::function<void()> pass_turn_;
};

}  // namespace farspan
