// The device's kernels: the CPU's, run on the device's memory, behind the checks that a card makes.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <set>

#include "runtime.h"

namespace mock {

using at::Tensor;
using Names = std::set<std::string>;
const c10::DispatchKeySet kOnDevice(c10::DispatchKey::CUDA), kOnHost(c10::DispatchKey::CPU);

// These change only a tensor's shape or storage, as views do, so they need no host tensors.
const Names kReshaping = {"aten::set_", "aten::resize_", "aten::is_set_to"};
const Names kIndexing = {"aten::index", "aten::_index_put_impl_"};
const Names kProducts = {"aten::mm",    "aten::bmm",     "aten::addmm",
                         "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"};

void count(const std::string& name) {
  std::lock_guard lock(state.mutex);
  state.operations[name]++;
}

void check_new(std::optional<at::ScalarType> dtype, std::optional<at::Device> device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  Guard().setDevice(device.value_or(kDevice));
  TORCH_CHECK_TYPE(!mock_lacks_float64 || dtype != at::kDouble, "this device has no float64");
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  check_new(dtype, device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_generic(size, device_allocator, kOnDevice, type, format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device> device, std::optional<bool>) {
  check_new(dtype, device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, stride, device_allocator, kOnDevice, type);
}

// A CPU tensor on the same memory.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  c10::DataPtr memory(tensor.storage().mutable_data(), c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
  Tensor host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kOnHost, tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

Tensor on_device(const Tensor& host) {
  Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
  Tensor tensor = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  on_host(tensor).copy_(dense);
  return tensor;
}

Tensor& copy_(Tensor& self, const Tensor& source, bool non_blocking) {
  count("aten::copy_");
  if (self.is_cuda() != source.is_cuda() && self.numel()) {
    if (!non_blocking) {
      wait("a blocking copy");
    } else if (self.is_cpu() && !(is_pinned(self.data_ptr()) && self.is_non_overlapping_and_dense())) {
      wait("a copy into pageable or strided memory");
    } else if (self.is_cpu() && mock_lagging) {
      Tensor value = self.new_empty_strided(self.sizes(), self.strides()).copy_(on_host(source));
      std::lock_guard lock(state.mutex);
      state.copies.emplace_back(self, value);
      return self;
    }
  }
  on_host(self).copy_(on_host(source));
  return self;
}

// Keeps the 10 bits of the mantissa that TF32 has.
Tensor as_tf32(const Tensor& host) {
  return host.contiguous().view(at::kInt).bitwise_and(~0x1FFF).view(at::kFloat);
}

bool uses_tf32(const std::string& name) {
  auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::TF32 && kProducts.count(name);
}

// One call of a CPU kernel: its arguments go to the host, and its results come back.
class Call {
 public:
  explicit Call(const c10::OperatorHandle& op) : name_(op.schema().name()) {}

  c10::IValue argument(const c10::IValue& value, const c10::Argument& about, bool listed = false) {
    if (value.isList()) {
      c10::impl::GenericList items(value.toList().elementType());
      for (const auto& item : value.toListRef()) {
        items.push_back(argument(item, about, true));
      }
      return items;
    }
    if (value.isDevice()) {
      return c10::Device(c10::kCPU);
    }
    if (value.isNone() && about.name() == "generator") {
      return at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(mock_generator));
    }
    if (!value.isTensor() || !value.toTensor().defined()) {
      return value;
    }
    const Tensor& tensor = value.toTensor();
    bool written = about.alias_info() && about.alias_info()->isWrite();
    if (listed && kIndexing.count(name_)) {
      if (tensor.is_cpu() || tensor.scalar_type() == at::kBool) {
        wait("indexing with a mask, or with indices on the host");
      }
    } else {
      bool is_number = tensor.dim() == 0 && !listed && !written;
      TORCH_CHECK(tensor.is_cuda() || is_number, "Expected all tensors to be on the same device, but ",
                  about.name(), " of ", name_, " is on ", tensor.device());
    }
    Tensor host = on_host(tensor);
    if (!written && host.scalar_type() == at::kFloat && is_factor(about) && uses_tf32(name_)) {
      host = as_tf32(host);
    }
    given_.push_back({tensor, host, written});
    return host;
  }

  // An `out` tensor that the kernel resized has left the device's memory.
  void write_back() {
    for (auto& [tensor, host, written] : given_) {
      if (written && (host.sizes() != tensor.sizes() || host.data_ptr() != tensor.data_ptr())) {
        Tensor value = host.clone();
        on_host(tensor.resize_(value.sizes())).copy_(value);
      }
    }
  }

  c10::IValue result(const c10::IValue& value) {
    if (value.isTensorList()) {
      c10::List<Tensor> items;
      for (const auto& item : value.toListRef()) {
        items.push_back(result(item).toTensor());
      }
      return items;
    }
    if (!value.isTensor() || !value.toTensor().defined()) {
      return value;
    }
    for (auto& given : given_) {
      if (given.host.is_same(value.toTensor())) {
        return given.tensor;
      }
    }
    return on_device(value.toTensor());
  }

 private:
  struct Given {
    Tensor tensor, host;
    bool written;
  };

  bool is_factor(const c10::Argument& about) const {
    return about.name() != "self" || name_ == "aten::mm" || name_ == "aten::bmm";
  }

  const std::string& name_;
  std::vector<Given> given_;
};

bool only_reshapes(const c10::FunctionSchema& schema) {
  auto alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || kReshaping.count(schema.name());
}

// Whether the result, or its shape, is a value that the host must read from the device.
bool reads_a_value(const c10::OperatorHandle& op) {
  bool tagged = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  return tagged && !kIndexing.count(op.schema().name());
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  if (only_reshapes(schema)) {
    return op.redispatchBoxed(kOnHost, stack);
  }
  count(schema.name());
  if (reads_a_value(op)) {
    wait(schema.name());
  }
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset);
  Call call(op);
  size_t first = stack->size() - schema.arguments().size();
  for (size_t k = first; k < stack->size(); k++) {
    (*stack)[k] = call.argument((*stack)[k], schema.arguments()[k - first]);
  }
  op.redispatchBoxed(kOnHost, stack);
  call.write_back();
  for (size_t k = first; k < stack->size(); k++) {
    (*stack)[k] = call.result((*stack)[k]);
  }
}

torch::CppFunction host_kernel() { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); }

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(host_kernel()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, device_allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  // A fallback comes after torch's generic kernels, which would split what is one kernel on a card.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    bool native = op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                  !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA);
    if (name.name.starts_with("aten::_foreach_") || (name.name.starts_with("aten::") && native)) {
      library.impl(c10::toString(name).c_str(), host_kernel());
    }
  }
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace mock

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, mock::Hooks)
}

extern "C" {
void mock_catch_up() { mock::catch_up(); }
void mock_pin(const void* start, size_t size) { mock::pin(start, size); }
bool mock_unpin(const void* start) { return mock::unpin(start); }

// Lines of an operation's name and its count.
const char* mock_operations() {
  static thread_local std::string text;
  std::lock_guard lock(mock::state.mutex);
  text.clear();
  for (const auto& [name, times] : mock::state.operations) {
    text += name + " " + std::to_string(times) + "\n";
  }
  return text.c_str();
}
}
