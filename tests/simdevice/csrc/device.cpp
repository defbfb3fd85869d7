// Registers the device with torch, when the library is loaded.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "kernels.h"

namespace sim {
namespace {

// The CPU's kernel would draw from the host's generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  const double keep = train.value_or(true) ? 1 - p : 1;
  const at::Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  device_allocator.recordStream(self.storage().data_ptr(), stream);
}

// Allows `parameter.data = tensor` between the host and the device, as torch does for CUDA.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.key_set().has_backend(c10::BackendComponent::MetaBit);
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

// The fallback ranks below an operator's composite form, whose temporaries a real kernel would not allocate.
bool prefers_cpu_kernel(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  const std::string& name = op.schema().name();
  if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) return false;
  if (name == "aten::_chunk_cat" || name == "aten::split_with_sizes_copy") return true;  // one kernel each on CUDA
  for (const c10::Argument& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;  // a view
  return op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional));
}

torch::CppFunction cpu_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>(); }

const bool registered = [] {
  c10::SetAllocator(kSim, &device_allocator);
  c10::impl::registerDeviceGuard(kSim, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Attention chooses as it does on the CPU: the flash kernel wherever that applies.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
  return true;
}();

}  // namespace

// For an operator that would otherwise run its composite form. It need not be defined yet.
void run_with_cpu_kernel(const std::string& name) {
  auto* library = new torch::Library(torch::Library::IMPL, name.substr(0, name.find("::")),
                                     c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);  // kept for good
  library->impl(name.c_str(), cpu_kernel());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(cpu_kernel()); }

// Torch resolves a lazy conjugate or negation by copying, so the copy must see it unresolved, or it would recurse.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", copy);
  library.impl("_local_scalar_dense", item);
  library.impl("native_dropout", dropout);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);

  // These touch no data, so torch's own serve every device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && prefers_cpu_kernel(*op))
      library.impl(c10::toString(name).c_str(), cpu_kernel());
  }
}

}  // namespace sim
