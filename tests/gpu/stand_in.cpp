// A second device type for machines that have none. Its memory is the host's, and its kernels are
// the CPU's. Like an accelerator, it refuses an operation that mixes devices, and its pointers
// fault when the host reads them.

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

extern "C" {
std::atomic<int64_t> allocated, peak, transfers;
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr uintptr_t kUnreadable = uintptr_t{1} << 54;  // Past any address that a process has.
constexpr size_t kHeader = 64;                         // It holds the size, and keeps the alignment.
thread_local bool in_kernel;

struct Allocator final : c10::Allocator {
  static void release(void* block) {
    allocated -= *static_cast<int64_t*>(block);
    c10::free_cpu(block);
  }
  c10::DataPtr allocate(size_t size) override {
    void* block = c10::alloc_cpu(kHeader + size);
    *static_cast<int64_t*>(block) = size;
    peak = std::max(peak.load(), allocated += size);
    auto data = (reinterpret_cast<uintptr_t>(block) + kHeader) | kUnreadable;
    return {reinterpret_cast<void*>(data), block, release, c10::Device(kType, 0)};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "Not needed"); }
} allocator;

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data_ptr()) & ~kUnreadable);
  return at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
}

void check_device(const c10::OperatorHandle& op, const c10::IValue& value) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) check_device(op, item);
  } else if (value.isTensor() && value.toTensor().defined()) {
    const auto& tensor = value.toTensor();
    TORCH_CHECK(tensor.is_privateuseone() || (tensor.is_cpu() && tensor.dim() == 0),
                "Expected all tensors to be on the same device, in ", op.schema().name());
  }
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  const auto given = torch::jit::last(stack, schema.arguments().size());
  const auto* alias = given.empty() ? nullptr : schema.arguments()[0].alias_info();
  const auto answer = [&](at::Tensor result) {
    torch::jit::drop(stack, given.size());
    stack->emplace_back(std::move(result));
  };
  const auto dtype = [&](size_t at) {
    return c10::dtype_or_default(given[at].toOptional<at::ScalarType>());
  };
  if (name == "aten::empty") {
    const auto format = given[5].toOptional<at::MemoryFormat>();
    answer(at::detail::empty_generic(given[0].toIntVector(), &allocator, kKeys, dtype(1), format));
  } else if (name == "aten::empty_strided") {
    const auto sizes = given[0].toIntVector(), strides = given[1].toIntVector();
    answer(at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, dtype(2)));
  } else if (name == "aten::_copy_from" || name == "aten::_copy_from_and_resize") {
    const at::Tensor source = given[0].toTensor(), target = given[1].toTensor();
    if (name != "aten::_copy_from" && target.sizes() != source.sizes()) {
      target.resize_(source.sizes());
    }
    transfers += !in_kernel && source.device() != target.device();
    if (target.numel()) on_host(target).copy_(on_host(source));
    answer(target);
  } else if ((alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::resize_") {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // These read no data.
  } else {
    // Indices may be on the host.
    const bool indexes = name == "aten::index" || name == "aten::_index_put_impl_";
    for (size_t at = 0; at < given.size(); ++at) {
      if (!(indexes && at == 1)) check_device(op, given[at]);
    }
    transfers += name == "aten::_local_scalar_dense" || name == "aten::equal";
    struct Kernel {
      Kernel() { in_kernel = true; }
      ~Kernel() { in_kernel = false; }
    } kernel;
    at::native::cpu_fallback(op, stack);
  }
}

// Torch lets `.data` be set across the CPU and CUDA, and libraries rely on it.
void is_compatible(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const auto first = torch::jit::pop(stack).toTensor(), second = torch::jit::pop(stack).toTensor();
  stack->emplace_back(!first.is_meta() && !second.is_meta());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type",
               torch::CppFunction::makeFromBoxedFunction<&is_compatible>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(kType, &allocator);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run>());
}
