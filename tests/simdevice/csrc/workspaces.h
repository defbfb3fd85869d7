// What CUDA's kernel for an operator allocates besides its results. tests/cuda holds these figures to the real ones.
#pragma once

#include <ATen/core/ivalue.h>

#include <string_view>

namespace sim {

inline int64_t round_up(int64_t number, int64_t multiple) { return (number + multiple - 1) / multiple * multiple; }

// `rows` counts the queries with their padding.
inline int64_t flash_backward_bytes(const at::Tensor& q, const at::Tensor& k, int64_t rows) {
  const int64_t heads = q.size(1), head_dim = q.size(-1);
  const int64_t q_sum = rows * heads * round_up(head_dim, head_dim <= 128 ? 32 : 64), softmax_terms = rows * heads;
  const int64_t keys_and_values_per_head = k.size(1) < heads ? 2 * q.nbytes() : 0;
  return (q_sum + softmax_terms) * sizeof(float) + keys_and_values_per_head;
}

inline int64_t workspace_bytes(std::string_view name, c10::ArrayRef<c10::IValue> arguments) {
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") {
    const at::Tensor &q = arguments[1].toTensor(), &k = arguments[2].toTensor();
    if (q.scalar_type() == at::kFloat) return q.nbytes() + q.nbytes() / q.size(3);  // the memory-efficient kernel
    return flash_backward_bytes(q, k, q.size(0) * round_up(q.size(2), 128));
  }
  if (name == "aten::_flash_attention_backward") {
    const at::Tensor &q = arguments[1].toTensor(), &k = arguments[2].toTensor(), &starts = arguments[6].toTensor();
    return flash_backward_bytes(q, k, q.size(0) + 128 * (starts.numel() - 1));
  }
  if (name == "aten::embedding_dense_backward") {
    const int64_t tokens = arguments[1].toTensor().numel();
    const int64_t partial_sums = tokens / 10 + std::min(tokens, arguments[2].toInt());
    return tokens > 3072 ? partial_sums * arguments[0].toTensor().size(-1) * sizeof(float) : 0;
  }
  return 0;
}

}  // namespace sim
