#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <memory>
#include <optional>

// GPU streams, events and pinned staging memory. On a CPU these are no-ops.
//
// Note [Streams]: compute runs on the device's current stream, and each CommWorker has its own.
// Whenever work passes between streams, the producer records a StreamEvent and the consumer waits
// for it. The caching allocator knows only the stream that allocated a tensor, so any other stream
// that uses the tensor must call record_stream().
namespace farspan {

// An event that marks the work queued so far on this thread's stream.
class StreamEvent {
 public:
  StreamEvent() = default;
  explicit StreamEvent(c10::Device device);

  // Makes this thread's stream wait for the event. Does not block the thread.
  void wait() const;
  // Blocks the thread until the GPU has reached the event.
  void synchronize() const;

 private:
  c10::Device device_ = c10::kCPU;
  std::shared_ptr<c10::Event> event_;
};

// A stream that has priority over compute; none on a CPU.
std::optional<c10::Stream> side_stream(c10::Device device);

// Keeps a thread from queueing work far ahead of its GPU. Memory that a side stream has used is not
// reused until the GPU gets there, so an unlimited lead would hold that of many layers at once.
class LeadLimit {
 public:
  // Marks this point, and blocks until the GPU has reached the mark before the last.
  void mark(c10::Device device);

 private:
  StreamEvent before_last_;
  StreamEvent last_;
};

// Keeps the tensor's memory from being reused until this thread's queued work is done.
void record_stream(const at::Tensor& tensor);

// CPU memory that is pinned if `device` is a GPU, so that the driver need not stage it again.
at::Tensor staging_bytes(int64_t count, c10::Device device);

// Queues a copy to `device`, and does not wait for it. The result may be `values` itself.
at::Tensor upload(const at::Tensor& values, c10::Device device);
// Copies to the CPU, and blocks until the copy is done. The result may be `values` itself.
at::Tensor download(const at::Tensor& values);

}  // namespace farspan
