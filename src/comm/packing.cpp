#include "comm/packing.h"

#include <ATen/ATen.h>

#include <cstring>

#include "comm/flat_codec.h"
#include "comm/token_codec.h"

namespace farspan {
namespace {

// bf16 has no blocks that an outlier could spoil.
bool separates_outliers(Encoding encoding) {
  return encoding.by_token && encoding.wire != Wire::kExact && encoding.wire != Wire::kBf16;
}

int64_t tokens_of(at::IntArrayRef shape) {
  return c10::multiply_integers(shape.slice(0, shape.size() - 1));
}

at::Tensor decoded(const at::Tensor& bytes, Encoding encoding, at::IntArrayRef shape) {
  if (separates_outliers(encoding))
    return decode_tokens(encoding.wire, bytes, tokens_of(shape), shape.back()).view(shape);
  const at::Tensor values = bytes.new_empty(shape, at::kFloat);
  decode_flat(encoding.wire, bytes, values, /*add=*/false);
  return values;
}

// Each measured message counts alike, because gradients are far smaller than activations.
void pack_tokens(const at::Tensor& values, const CodecSpec& codec, const at::Tensor& bytes) {
  if (separates_outliers(codec.encoding())) {
    encode_tokens(codec.wire, values, bytes);
  } else {
    encode_flat(codec.wire, values, bytes);
  }
  if (!codec.stats || !codec.stats->wants_sample()) return;
  const at::Tensor error =
      relative_token_error(values, decoded(bytes, codec.encoding(), values.sizes()));
  codec.stats->add(at::stack({error, error.isfinite().to(at::kDouble)}));
}

}  // namespace

int64_t payload_bytes(Encoding encoding, at::ScalarType dtype, at::IntArrayRef shape) {
  if (separates_outliers(encoding))
    return encoded_token_bytes(encoding.wire, tokens_of(shape), shape.back());
  const int64_t count = c10::multiply_integers(shape);
  return encoding.wire == Wire::kExact ? count * static_cast<int64_t>(c10::elementSize(dtype))
                                       : encoded_bytes(encoding.wire, count);
}

void pack(const at::Tensor& values, const CodecSpec& codec, const at::Tensor& bytes) {
  record_stream(values);
  const at::Tensor staged = upload(values, bytes.device());
  if (codec.wire == Wire::kExact) {
    if (staged.is_cpu() && staged.is_contiguous()) {
      std::memcpy(bytes.data_ptr(), staged.const_data_ptr(), staged.nbytes());
    } else {
      bytes.view(staged.scalar_type()).view(staged.sizes()).copy_(staged);
    }
    return;
  }
  const at::Tensor fp32 = staged.to(at::kFloat).contiguous();
  if (codec.by_token) {
    pack_tokens(fp32.view({tokens_of(fp32.sizes()), fp32.size(-1)}), codec, bytes);
  } else {
    encode_flat(codec.wire, fp32, bytes, codec.stats.get());
  }
}

void unpack(const at::Tensor& bytes, const Incoming& in) {
  record_stream(in.values);
  const Wire wire = in.encoding.wire;
  const bool is_flat = wire == Wire::kExact ? in.sent_as == at::kFloat && bytes.is_cpu()
                                            : !separates_outliers(in.encoding);
  if (is_flat && in.values.scalar_type() == at::kFloat && in.values.is_contiguous() &&
      in.values.device() == bytes.device()) {
    decode_flat(wire, bytes, in.values, in.add);
    return;
  }
  const at::Tensor received = wire == Wire::kExact ? bytes.view(in.sent_as).view(in.values.sizes())
                                                   : decoded(bytes, in.encoding, in.values.sizes());
  if (in.add) {
    in.values.add_(received.to(in.values.device()));
  } else {
    in.values.copy_(received);
  }
}

}  // namespace farspan
