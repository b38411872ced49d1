#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

namespace c10d {
class Backend;
}

// Functions of this library report errors by throwing std::runtime_error, with a message that names
// the cause.
// A `wire` is the format in which values are sent between ranks (the communication dtype): "exact",
// "bf16", "fp8", "int8", "8bit" or "int4". "8bit" quantizes gradients and other sums to fp8, and
// "int4" quantizes them to int4; both send everything else as int8.
namespace farspan {

class Communicator;  // private

inline namespace v1 {

// A process group. Copies share one connection, which must outlive the autograd graphs that use it.
class Group {
 public:
  // A group of one rank, whose tensors are on `device`: the CPU, or a GPU with an explicit index.
  explicit Group(c10::Device device = c10::kCPU);
  // Collective. The backend must not be used for anything else.
  explicit Group(const c10::intrusive_ptr<c10d::Backend>& backend, c10::Device device = c10::kCPU);
  // Likewise, with a second backend of the same ranks for data on the CPU. On NCCL alone, a sharded
  // module waits for the GPU before each transfer, to check that all ranks mean the same one.
  Group(const c10::intrusive_ptr<c10d::Backend>& nccl, c10::Device device,
        const c10::intrusive_ptr<c10d::Backend>& host);

  int rank() const;
  int size() const;

 private:
  friend struct Access;
  std::shared_ptr<Communicator> communicator_;
};

// Quantized collectives. Each value is quantized once per hop and summed in fp32, and every rank
// ends with the same bits. They block, and are not differentiable.

// Sums over the ranks, in place.
void all_reduce(const Group& group, const at::Tensor& values, const std::string& wire = "exact");
// Concatenates all ranks' tensors along dimension 0, in which their sizes may differ.
at::Tensor all_gather(const Group& group, const at::Tensor& rows,
                      const std::string& wire = "exact");
// Sums over the ranks, and returns this rank's part along dimension 0, as at::tensor_split cuts it.
at::Tensor reduce_scatter(const Group& group, const at::Tensor& values,
                          const std::string& wire = "exact");

}  // namespace v1
}  // namespace farspan
