#include "device/cuda_only.h"

#include <ATen/ATen.h>

#include <cmath>

#include "ops/tensors.h"

namespace farspan::test_gpu {
namespace {

// By name, because later versions of PyTorch add arguments.
using Arguments = std::map<std::string, c10::IValue>;

at::Tensor fp32_of(const Arguments& arguments, const char* name) {
  return arguments.at(name).toTensor().to(at::kFloat);
}

Tensors add_product_in_fp32(const Arguments& arguments) {
  const at::Tensor out = arguments.at("out").toTensor();
  TORCH_CHECK(out.scalar_type() == at::kFloat &&
              arguments.at("mat1").toTensor().dtype() == arguments.at("mat2").toTensor().dtype());
  return {out.copy_(at::addmm(fp32_of(arguments, "self"), fp32_of(arguments, "mat1"),
                              fp32_of(arguments, "mat2")))};
}

// FlashAttention's variable-length form, as one dense attention over all tokens.
struct DenseAttention {
  explicit DenseAttention(const Arguments& arguments)
      : queries(heads_of(arguments, "query")),
        kv_heads(arguments.at("key").toTensor().size(1)),
        keys(heads_of(arguments, "key").repeat_interleave(queries.size(0) / kv_heads, 0)),
        values(heads_of(arguments, "value").repeat_interleave(queries.size(0) / kv_heads, 0)),
        scale(1 / std::sqrt(queries.size(2))),
        probabilities((queries.bmm(keys.mT()) * scale)
                          .masked_fill(visible(arguments).logical_not(), -INFINITY)
                          .softmax(2)) {}

  // Returns [head, token, head_dim].
  static at::Tensor heads_of(const Arguments& arguments, const char* name) {
    const at::Tensor packed = arguments.at(name).toTensor();
    TORCH_CHECK(packed.scalar_type() == at::kBFloat16 && packed.dim() == 3 &&
                    packed.size(2) % 8 == 0 && packed.stride(2) == 1,
                "FlashAttention cannot take this ", name);
    return packed.to(at::kFloat).transpose(0, 1);
  }

  at::Tensor visible(const Arguments& arguments) const {
    const at::Tensor boundaries = arguments.at("cum_seq_q").toTensor();
    const at::Tensor lengths = boundaries.diff().to(at::kLong);
    TORCH_CHECK(boundaries.scalar_type() == at::kInt && arguments.at("is_causal").toBool() &&
                lengths.sum().item<int64_t>() == queries.size(1) &&
                lengths.max().item<int64_t>() <= arguments.at("max_q").toInt());
    const at::Tensor samples = at::repeat_interleave(lengths);
    const at::Tensor mask = samples.unsqueeze(1).eq(samples).tril();
    const c10::IValue& left = arguments.at("window_size_left");
    return left.isNone() ? mask : mask.triu(-left.toInt());
  }

  static at::Tensor packed(const at::Tensor& heads) {
    return heads.transpose(0, 1).to(at::kBFloat16).contiguous();
  }

  at::Tensor queries;
  int64_t kv_heads;
  at::Tensor keys;
  at::Tensor values;
  double scale;
  at::Tensor probabilities;
};

Tensors flash_forward(const Arguments& arguments) {
  const DenseAttention dense(arguments);
  Tensors results{DenseAttention::packed(dense.probabilities.bmm(dense.values))};
  while (results.size() < 5) results.push_back(at::empty({0}));  // backward below reads none
  return results;
}

Tensors flash_backward(const Arguments& arguments) {
  const DenseAttention dense(arguments);
  const at::Tensor gradient = fp32_of(arguments, "grad_out").transpose(0, 1);
  const at::Tensor of_scores = at::_softmax_backward_data(gradient.bmm(dense.values.mT()),
                                                          dense.probabilities, 2, at::kFloat) *
                               dense.scale;
  const auto by_kv_head = [&](const at::Tensor& heads) {
    return DenseAttention::packed(heads.unflatten(0, {dense.kv_heads, -1}).sum(1));
  };
  return {DenseAttention::packed(of_scores.bmm(dense.keys)),
          by_kv_head(of_scores.mT().bmm(dense.queries)),
          by_kv_head(dense.probabilities.mT().bmm(gradient))};
}

}  // namespace

bool run_cuda_only(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const std::map<std::string, Tensors (*)(const Arguments&)> kOperators{
      {"aten::addmm.dtype_out", add_product_in_fp32},
      {"aten::_flash_attention_forward", flash_forward},
      {"aten::_flash_attention_backward", flash_backward}};
  const auto found = kOperators.find(c10::toString(op.operator_name()));
  if (found == kOperators.end()) return false;
  Arguments arguments;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (size_t i = declared.size(); i-- > 0;) arguments[declared[i].name()] = torch::jit::pop(stack);
  for (const at::Tensor& result : found->second(arguments)) stack.emplace_back(result);
  return true;
}

}  // namespace farspan::test_gpu
