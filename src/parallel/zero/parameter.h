#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "parallel/piece.h"

namespace farspan {

class Bucket;

// The two parts of a bucket. Only matrices travel on a lossy wire, or are stored in a lossy format.
enum Segment : uint8_t { kMatrices, kVectors };
inline constexpr std::array<Segment, 2> kSegments{kMatrices, kVectors};

// A weight as the model's code sees it: one local tensor, which is the boxes of its pieces joined
// along the first dimension. Its memory belongs to a bucket.
class Parameter {
 public:
  // `padded_numel` is the most values that it has on any tensor-parallel rank. Those ranks lay out
  // their buckets alike, so the pieces that they share are sharded at the same places.
  explicit Parameter(std::vector<Piece> pieces, bool trainable = true, int64_t padded_numel = 0);
  // A tensor that is not split.
  Parameter(std::string name, Shape shape, bool trainable = true);

  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;

  const std::vector<Piece>& pieces() const { return pieces_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return numel(shape_); }
  int64_t padded_numel() const { return padded_numel_; }
  bool trainable() const { return trainable_; }
  bool is_matrix() const { return shape_.size() >= 2; }
  Segment segment() const { return is_matrix() ? kMatrices : kVectors; }

  // Valid only while its unit runs. Autograd takes the gradient from here to the bucket.
  const at::Tensor& value() const;

  // The fp32 sum in the bucket, for an operation that adds its gradient in place instead.
  at::Tensor gradient() const;

  std::optional<at::ScalarType> dtype;  // of compute, if it has one of its own
  // Whether it is quantized if it is frozen. The weight must then be read only by its own unit.
  bool quantizable = false;

 private:
  friend class Bucket;
  friend class UnshardGuard;

  std::vector<Piece> pieces_;
  Shape shape_;
  int64_t padded_numel_;
  bool trainable_;
  Bucket* bucket_ = nullptr;
  size_t slot_ = 0;
  at::Tensor value_;
};

// Makes Parameter::value() return the gathered weights for as long as it lives.
class UnshardGuard {
 public:
  UnshardGuard(std::vector<Parameter*> parameters, std::vector<at::Tensor> values);
  UnshardGuard(const UnshardGuard&) = delete;
  UnshardGuard& operator=(const UnshardGuard&) = delete;
  ~UnshardGuard() { swap(); }

 private:
  void swap();

  std::vector<Parameter*> parameters_;
  std::vector<at::Tensor> values_;
};

// Parameters that are used together, and so are gathered and freed together, as an FSDP unit is.
struct Unit {
  std::string name;
  std::vector<Parameter*> parameters;
};

}  // namespace farspan
