// Runs any operator with its CPU kernel, under CUDA's placement rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "tensors.h"
#include "workspaces.h"

namespace sim {

// The host needs their result, or its size, so on CUDA they wait for the stream.
inline bool synchronizes(std::string_view name) {
  static const auto& names = *new std::set<std::string_view>{
      "aten::_unique2", "aten::bincount",      "aten::equal",   "aten::unique_consecutive",
      "aten::nonzero",  "aten::masked_select", "aten::unique_dim"};
  return names.contains(name);
}

class CpuKernelCall {
 public:
  CpuKernelCall(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name()),
        device_(find_device()),
        launch_(name_.c_str(), current_stream(device_)),
        synchronizes_(synchronizes(name_)) {}

  void run() {
    const auto& arguments = op_.schema().arguments();
    const size_t first = stack_.size() - arguments.size();
    const int64_t workspace = workspace_bytes(name_, torch::jit::last(stack_, arguments.size()));
    for (size_t i = 0; i < arguments.size(); ++i) argument_to_host(stack_[first + i], arguments[i]);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    for (const auto& [tensor, view] : written_) follow_resize(tensor, view);
    for (size_t i = first; i < stack_.size(); ++i) result_to_device(stack_[i]);
    if (workspace) empty({workspace}, at::kByte, {}, device_, {}, {});
    launch_.finish();
    if (!synchronizes_) return;
    count_host_sync();
    synchronize_stream(current_stream(device_));
  }

 private:
  c10::Device find_device() const {
    for (const c10::IValue& value : torch::jit::last(stack_, op_.schema().arguments().size())) {
      if (value.isTensor() && on_device(value.toTensor())) return value.toTensor().device();
      if (value.isDevice()) return resolve(value.toDevice());
      if (!value.isList()) continue;
      for (const c10::IValue& item : value.toListRef())
        if (item.isTensor() && on_device(item.toTensor())) return item.toTensor().device();
    }
    return resolve(kSim);
  }

  void argument_to_host(c10::IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) {
      value = tensor_to_host(value.toTensor(), argument);
    } else if (value.isTensorList()) {
      c10::List<at::Tensor> views;
      for (const c10::IValue& item : value.toListRef()) views.push_back(tensor_to_host(item.toTensor(), argument));
      value = std::move(views);
    } else if (value.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> views;
      for (const c10::IValue& item : value.toListRef())
        views.push_back(item.isNone() ? std::nullopt : std::optional(index_to_host(item.toTensor(), argument)));
      value = std::move(views);
    } else if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (argument.name() == "generator") {
      const at::Generator generator = value.isNone() ? default_generator(device_.index()) : value.toGenerator();
      TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
                  generator.device().type(), "'");
      value = generator.get<Generator>()->next_host_generator();
    }
  }

  at::Tensor tensor_to_host(const at::Tensor& tensor, const c10::Argument& argument) {
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !writes)) return tensor;
    if (tensor.is_cpu() && argument.name() == "positions") return tensor;  // our operators read them on the host
    TORCH_CHECK(tensor.device() == device_,
                "Expected all tensors to be on the same device, but found at least two devices, ", device_, " and ",
                tensor.device(), "! (when checking argument ", argument.name(), " of ", name_, ")");
    at::Tensor view = launch_.view(tensor, writes);
    if (writes) written_.emplace_back(tensor, view);
    return view;
  }

  // Indices may be on the host, and are then copied. A mask on the device has to be counted by the host.
  at::Tensor index_to_host(const at::Tensor& index, const c10::Argument& argument) {
    if (index.defined() && index.is_cpu()) {
      Lock lock(bookkeeping);
      ledger.count_copy(Direction::ToDevice, index.nbytes(), /*blocking=*/true);
      return index;
    }
    synchronizes_ |= name_ == "aten::index" && index.defined() && index.scalar_type() == at::kBool;
    return tensor_to_host(index, argument);
  }

  // A kernel may resize an `out` argument, which then lies in host memory of its own.
  void follow_resize(const at::Tensor& tensor, const at::Tensor& view) {
    const bool moved = view.storage().data() != tensor.storage().data();
    if (!moved && view.sizes() == tensor.sizes() && view.strides() == tensor.strides()) return;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    grow_storage_to_fit(tensor);
    if (moved) fill(tensor, view);
    else launch_.write(tensor);
  }

  void fill(const at::Tensor& tensor, const at::Tensor& result) {
    if (tensor.numel() == 0) return;
    const Span span = span_of(tensor);
    launch_.touch(span, true);
    std::memcpy(span.begin, result.const_data_ptr(), span.bytes);
  }

  void result_to_device(c10::IValue& value) {
    if (value.isTensor()) {
      value = tensor_to_device(value.toTensor());
    } else if (value.isTensorList()) {
      c10::List<at::Tensor> tensors;
      for (const c10::IValue& item : value.toListRef()) tensors.push_back(tensor_to_device(item.toTensor()));
      value = std::move(tensors);
    }
  }

  // The CPU kernel's own temporaries take no device memory.
  at::Tensor tensor_to_device(const at::Tensor& result) {
    if (!result.defined()) return result;
    for (const auto& [tensor, view] : written_)
      if (view.is_same(result)) return tensor;
    at::Tensor tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    fill(tensor, result);
    return tensor;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string& name_;
  const c10::Device device_;
  Launch launch_;
  bool synchronizes_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // each with its host view
};

inline void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // The host views that replace the arguments do not own their memory.
  const torch::jit::Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
  CpuKernelCall(op, *stack).run();
}

}  // namespace sim
