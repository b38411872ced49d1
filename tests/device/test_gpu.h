#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "engine/cluster.h"

// A stand-in for GPUs, on PyTorch's PrivateUse1 device. It computes on the CPU, at once, but it is
// as strict as CUDA:
// - The host cannot read its memory, and an operator refuses tensors of different devices.
// - It tracks the order of streams, and reports work that could race on a real GPU.
// It changes the process's accelerator, so only this test program has it.
namespace farspan::test_gpu {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

// Registers the device with PyTorch.
void install();

// For clusters. If `with_nccl` is off, tensors travel through the host.
const Gpus& gpus(bool with_nccl);

// Calls that the device pretends were never made, as if they had been deleted from the engine.
enum class Omission : uint8_t { kNothing, kWaitsOfWorkers, kWaitsOfCompute, kRecordStream };
void omit(Omission omission);

// What could have gone wrong on a real GPU since the last call.
std::vector<std::string> take_races();

// How often each operator has run on any of the devices since the last call, with these two.
constexpr const char* kSync = "a wait of the host for a whole stream";
constexpr const char* kEventSync = "a wait of the host for an event";
std::map<std::string, int64_t> take_counts();

// For the parts of the device.

void install_runtime();
void install_kernels();
void count(const std::string& operation);
c10::Stream current_stream(c10::Device device);
c10::Allocator& allocator();
bool is_pinned(const void* address);
// The tensor's memory as a CPU tensor, for an operation on the current stream.
at::Tensor host_view(const at::Tensor& tensor, bool writes, const std::string& operation);

}  // namespace farspan::test_gpu
