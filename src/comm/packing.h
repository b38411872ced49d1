#pragma once

#include "comm/group.h"

// Converts tensors to and from the bytes of a message, which are on the CPU or on the tensors' GPU.
namespace farspan {

int64_t payload_bytes(Encoding encoding, at::ScalarType dtype, at::IntArrayRef shape);

// `bytes` must hold payload_bytes() bytes and be 8-byte aligned.
void pack(const at::Tensor& values, const CodecSpec& codec, const at::Tensor& bytes);
void unpack(const at::Tensor& bytes, const Incoming& in);

}  // namespace farspan
