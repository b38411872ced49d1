#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/rank_context.h"

namespace farspan {

// A handle on a task that was submitted to a CommWorker. A default one is already done.
class Work {
 public:
  Work() = default;
  Work(std::shared_future<StreamEvent> done, const RankContext& context)
      : done_(std::move(done)), context_(context) {}

  // Throws what the task threw. On a GPU its kernels may only be queued; see Note [Streams].
  void wait() const;
  // As wait(), for a later task of the same worker. The time does not count as a stall of compute.
  void wait_in_task() const;
  bool done() const;
  // The opposite of done(), but it throws what a finished task threw.
  bool is_running() const;

 private:
  std::shared_future<StreamEvent> done_;
  std::optional<RankContext> context_;
};

// Overlaps communication with compute: it runs tasks in the order of their submission.
//
// Note [One worker]: collectives block, and a group is used by one worker at a time. Ranks that
// submit the same tasks therefore issue the same sequence of collectives, even where a task makes
// several, on several groups.
//
// Note [Lanes]: with one thread, the link idles between two transfers, while the first is decoded
// and the second is encoded and announced. A worker with several lanes deals its tasks to that many
// threads in turn, and starts each as soon as the one before has posted its first transfer. Its
// groups must allow that, and a task that touches what an earlier one does must wait for it.
//
// Note [Launch order]: NCCL can deadlock unless all ranks launch the collectives of all their
// communicators in one order. So groups on NCCL share a worker. Where the caller makes collectives
// too, that worker has no lanes: each task runs within submit(), and only queues work on its
// stream.
class CommWorker {
 public:
  explicit CommWorker(const RankContext& context, int lanes = 1);
  CommWorker(const CommWorker&) = delete;
  CommWorker& operator=(const CommWorker&) = delete;
  // Finishes the tasks, unless an exception is in flight: the other ranks may never join them.
  ~CommWorker();

  // `task` must own all that it touches, since it may outlive the worker. Once a task has thrown,
  // the later ones do not run, and throw the same exception.
  [[nodiscard]] Work submit(std::string operation, std::function<void()> task);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::vector<std::thread> threads_;
};

}  // namespace farspan
