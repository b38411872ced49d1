#pragma once

#include <ATen/core/Tensor.h>

#include "comm/wires.h"

// The block codecs, for contiguous fp32 tensors on any device.
namespace farspan {

// If there are `stats`, they get a sample of the error.
void encode_flat(Wire wire, const at::Tensor& values, const at::Tensor& bytes,
                 WireStats* stats = nullptr);
void decode_flat(Wire wire, const at::Tensor& bytes, const at::Tensor& values, bool add);

}  // namespace farspan
