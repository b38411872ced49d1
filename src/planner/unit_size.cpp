#include "planner/unit_size.h"

namespace farspan {
namespace {

double bytes_in(StorageFormat format, double values) {
  return values * block_bytes(format) / kBlockValues;
}

double on_wire(Wire wire, double values, double exact_bytes) {
  return wire == Wire::kExact ? exact_bytes
                              : values * encoded_bytes(wire, kBlockValues) / kBlockValues;
}

UnitSize size_of(const Parameter& parameter, const Job& job) {
  const StoragePolicy policy = policy_of(job, BucketKind::of(parameter, job.model.storage));
  const Segment segment = parameter.segment();
  const StateFormats& formats = policy.formats[segment];
  const auto values = static_cast<double>(parameter.padded_numel());
  const bool is_quantized = has_blocks(formats.master);
  const auto wire = [&](TensorKind kind) {
    return segment == kMatrices && !is_quantized ? job.parallel.wire(kind) : Wire::kExact;
  };

  UnitSize size{.matrix_values = segment == kMatrices ? values : 0,
                .trainable_values = policy.trainable ? values : 0,
                .quantized_values = is_quantized ? values : 0,
                .gathered_bytes = is_quantized ? bytes_in(formats.master, values)
                                               : values * c10::elementSize(policy.dtype)};
  const double masters = policy.trainable ? bytes_in(formats.master, values) : size.gathered_bytes;
  const double shared = policy.separates_masters[segment] ? 0 : size.gathered_bytes;
  size.weight_bytes =
      (policy.keeps_whole_weights ? size.gathered_bytes : 0) + (masters - shared) / policy.shards;
  if (policy.shards > 1)
    size.weight_wire_bytes = on_wire(wire(TensorKind::kWeights), values, size.gathered_bytes);
  if (!policy.trainable) return size;

  for (const Piece& piece : parameter.pieces()) {
    size.gradient_bytes += bytes_in(policy.gradient_format(segment, piece), piece.region.count()) /
                           (policy.keeps_whole_gradient ? 1 : policy.shards);
  }
  if (job.update.optimizer.kind == OptimizerSpec::Kind::kAdamW) {
    size.optimizer_bytes =
        (bytes_in(formats.first_moment, values) + bytes_in(formats.second_moment, values)) /
        policy.shards;
  }
  size.gradient_wire_bytes = on_wire(wire(TensorKind::kGradients), values, values * sizeof(float));
  return size;
}

}  // namespace

UnitSize UnitSize::of(const Unit& unit, const Job& job) {
  UnitSize size;
  for (const Parameter* parameter : unit.parameters) size += size_of(*parameter, job);
  return size;
}

UnitSize& UnitSize::operator+=(const UnitSize& other) {
  matrix_values += other.matrix_values;
  trainable_values += other.trainable_values;
  quantized_values += other.quantized_values;
  gathered_bytes += other.gathered_bytes;
  weight_bytes += other.weight_bytes;
  gradient_bytes += other.gradient_bytes;
  optimizer_bytes += other.optimizer_bytes;
  weight_wire_bytes += other.weight_wire_bytes;
  gradient_wire_bytes += other.gradient_wire_bytes;
  return *this;
}

StoragePolicy policy_of(const Job& job, const BucketKind& kind) {
  const Layout& layout = job.parallel.layout;
  return StoragePolicy::of({.zero = layout.zero,
                            .weights = {job.parallel.wire(TensorKind::kWeights)},
                            .dtype = job.model.dtype,
                            .storage = job.model.storage},
                           layout.shards(), kind);
}

}  // namespace farspan
