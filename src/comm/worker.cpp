#include "comm/worker.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

#include "comm/lane.h"

namespace farspan {

void Work::wait() const {
  if (!context_) return;
  const StallTimer stall(context_.value());
  done_.get().wait();
}

void Work::wait_in_task() const {
  if (done_.valid()) done_.get().wait();
}

bool Work::done() const {
  return !done_.valid() || done_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool Work::is_running() const {
  if (!done()) return true;
  wait();
  return false;
}

struct CommWorker::Queue {
  Queue(RankContext rank, int lane_count)
      : context(std::move(rank)), lanes(lane_count), streams(std::max(1, lanes)) {}

  struct Task {
    std::string operation;
    std::function<void()> run;
    std::promise<StreamEvent> done;
    StreamEvent inputs;
  };

  std::optional<Task> next(int lane) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return tasks.empty() ? closed : turn == lane; });
    if (tasks.empty()) return std::nullopt;
    Task task = std::move(tasks.front());
    tasks.pop_front();
    if (tasks.empty()) changed.notify_all();
    return task;
  }

  void pass_turn() {
    const std::scoped_lock lock(mutex);
    turn = (turn + 1) % lanes;
    changed.notify_all();
  }

  // Records `error` if it is the first, and returns the first.
  std::exception_ptr first_failure(const std::exception_ptr& error = nullptr) {
    const std::scoped_lock lock(mutex);
    if (!failure) failure = error;
    return failure;
  }

  void run(Task& task, int lane) {
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    try {
      if (const std::exception_ptr earlier = first_failure()) std::rethrow_exception(earlier);
      if (!streams[lane]) streams[lane] = side_stream(context.device());
      // A lane stays on its GPU between tasks, or freeing an event would open GPU 0.
      if (lanes > 0 && streams[lane]) at::accelerator::setDeviceIndex(context.device().index());
      const c10::OptionalStreamGuard on_stream(streams[lane]);
      context.enter(task.operation);
      const Trace::Span span = context.span(Trace::kTransfer, task.operation);
      task.inputs.wait();
      // The task's tensors are freed before its waiter goes on.
      std::exchange(task.run, nullptr)();
      task.done.set_value(StreamEvent(context.device()));
    } catch (...) {
      task.done.set_exception(first_failure(std::current_exception()));
    }
  }

  void serve(int lane) {
    while (std::optional<Task> task = next(lane)) {
      Lane::current().take_turn(lane, [this] { pass_turn(); });
      run(*task, lane);
      Lane::current().pass_turn();
    }
  }

  RankContext context;
  int lanes;
  std::vector<std::optional<c10::Stream>> streams;  // by lane
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  int turn = 0;  // the lane that takes the next task
  std::exception_ptr failure;
  bool closed = false;
};

CommWorker::CommWorker(const RankContext& context, int lanes)
    : queue_(std::make_shared<Queue>(context, lanes)) {
  threads_.reserve(lanes);
  for (int lane = 0; lane < lanes; ++lane)
    threads_.emplace_back([queue = queue_, lane] { queue->serve(lane); });
}

CommWorker::~CommWorker() {
  const bool abandon = std::uncaught_exceptions() > 0;
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->closed = true;
    if (abandon) queue_->tasks.clear();
  }
  queue_->changed.notify_all();
  for (std::thread& thread : threads_) abandon ? thread.detach() : thread.join();
}

Work CommWorker::submit(std::string operation, std::function<void()> task) {
  Queue::Task queued{
      std::move(operation), std::move(task), {}, StreamEvent(queue_->context.device())};
  Work work(queued.done.get_future().share(), queue_->context);
  if (threads_.empty()) {
    queue_->run(queued, 0);
    return work;
  }
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->tasks.push_back(std::move(queued));
  }
  queue_->changed.notify_all();
  return work;
}

}  // namespace farspan
