#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "ops/storage/arrays.h"

namespace farspan {

// Flat values in a storage format, on any device. Like a tensor, this refers to memory that its
// copies share.
class StoredValues {
 public:
  StoredValues() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): most values are a plain tensor
  StoredValues(at::Tensor plain);

  // Plain ones get the dtype of `options`.
  static StoredValues zeros(StorageFormat format, int64_t count, at::TensorOptions options);
  // Extends flat bf16 values to kCorrectedBf16, in place.
  static StoredValues with_corrections(const at::Tensor& bf16);
  // A view of stored_bytes(format, count) bytes, as bytes() gives them.
  static StoredValues from_bytes(StorageFormat format, int64_t count, const at::Tensor& bytes);

  bool defined() const { return data_.defined(); }
  bool is_plain() const { return format_ == StorageFormat::kPlain; }
  StorageFormat format() const { return format_; }
  int64_t count() const { return count_; }
  int64_t nbytes() const;

  // Throws unless they are plain.
  const at::Tensor& tensor() const;
  // The plain values, the bf16 values without their corrections, or the bytes of the blocks.
  const at::Tensor& data() const { return data_; }
  storage::Array array() const;

  // A view. If the format has blocks, it must start one.
  StoredValues narrow(int64_t first, int64_t count) const;
  // The same values in other memory, which `move` gives for each tensor that holds them.
  StoredValues moved(const std::function<at::Tensor(const at::Tensor&)>& move) const;
  // On the CPU, as a checkpoint stores them: plain values in fp32, and corrections last.
  at::Tensor bytes() const;

  // Plain values give a view of themselves, and the others fp32.
  at::Tensor decoded() const { return decoded(0, count_); }
  at::Tensor decoded(int64_t first, int64_t count) const;
  bool is_finite() const;

  void zero() const;
  // Rounds flat fp32 values to the format.
  void assign(const at::Tensor& values) const;
  // Assigns what `read` writes into fp32 tensors on the CPU, which hold one part of them at a time.
  void fill(const std::function<void(int64_t first, const at::Tensor& values)>& read) const;

 private:
  StoredValues(StorageFormat format, int64_t count, at::Tensor data, at::Tensor corrections = {});

  StorageFormat format_ = StorageFormat::kPlain;
  int64_t count_ = 0;
  at::Tensor data_;
  at::Tensor corrections_;
};

// The tensors of storage::Update. The moments are undefined for SGD.
struct CompactUpdate {
  kernel::AdamWStep step;
  uint32_t key;
  StoredValues master;
  StoredValues gradient;
  StoredValues first_moment;
  StoredValues second_moment;

  storage::Update task() const;
};

// Into a flat tensor in fp32 or bf16.
storage::Decoding decoding_task(const StoredValues& from, const at::Tensor& to);

// Takes one pass over the values, and allocates no temporary.
bool all_finite(const at::Tensor& values);

}  // namespace farspan
