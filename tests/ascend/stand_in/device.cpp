// A strict `npu` in torch's PrivateUse1 slot. Its memory is the host's and its kernels are the CPU's, but it
// refuses tensors of other devices, its fresh memory is NaN, and using freed storage is an error.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <bit>
#include <map>
#include <mutex>

namespace {

using namespace c10;
using at::Tensor;
using std::optional;

constexpr DeviceType NPU = DeviceType::PrivateUse1;
constexpr DeviceIndex NUM_DEVICES = 8;
constexpr DispatchKeySet NPU_KEYS(DispatchKey::PrivateUse1);

Device bound_device(NPU, 0);  // a process uses one device

// Memory

void* poisoned(size_t size) {
  void* data = alloc_cpu(size);
  if (size) memset(data, 0xff, size);  // NaN as any float, and -1 as any integer
  return data;
}

struct HostBacked : Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

std::mutex device_lock;
std::map<void*, size_t> device_blocks;
int64_t num_bytes_ever_allocated = 0, num_bytes_in_use = 0, most_bytes_in_use = 0;

struct : HostBacked {
  DataPtr allocate(size_t size) override {
    void* data = poisoned(size);
    std::lock_guard lock(device_lock);
    device_blocks[data] = size;
    num_bytes_ever_allocated += size;
    most_bytes_in_use = std::max(most_bytes_in_use, num_bytes_in_use += size);
    return {data, data, &release, bound_device};
  }
  static void release(void* data) {
    std::lock_guard lock(device_lock);
    num_bytes_in_use -= device_blocks.extract(data).mapped();
    free_cpu(data);
  }
} device_allocator;

std::mutex pinned_lock;
std::map<const char*, size_t> pinned_blocks;
int64_t num_bytes_ever_pinned = 0;

struct : HostBacked {
  DataPtr allocate(size_t size) override {
    void* data = poisoned(size);
    std::lock_guard lock(pinned_lock);
    pinned_blocks[static_cast<char*>(data)] = size;
    num_bytes_ever_pinned += size ? std::bit_ceil(size) : 0;  // as torch's pinned allocator rounds
    return {data, data, &release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard lock(pinned_lock);
    pinned_blocks.erase(static_cast<char*>(data));
    free_cpu(data);
  }
} pinned_allocator;

void resize_storage(const Storage& storage, size_t size) {
  DataPtr fresh = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

// What torch asks of a backend

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(pinned_lock);
    return pinned_blocks.contains(static_cast<const char*>(data));
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

// There is one stream, and its work is done by the time it is queued.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return NPU; }
  DeviceIndex deviceCount() const noexcept override { return NUM_DEVICES; }
  Device getDevice() const override { return bound_device; }
  Device exchangeDevice(Device) const override { return bound_device; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, bound_device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Tensors

void require_bound(optional<Device> device) {
  TORCH_CHECK(!device || !device->has_index() || *device == bound_device,
              "this process uses ", bound_device, ", but made a tensor on ", *device);
}

Tensor empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  require_bound(device);
  return at::detail::empty_generic(sizes, &device_allocator, NPU_KEYS, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  require_bound(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, NPU_KEYS, dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t size = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
  return tensor;
}

// The same bytes, as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "this npu tensor's storage has been freed");
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, tensor.options().device(kCPU));
}

Tensor copy(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  host_view(to).copy_(host_view(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) { return copy(from, to.resize_(from.sizes()), false); }

// As in torch-npu, `module.to` keeps its parameters, and so the marks that Megatron puts on them.
bool can_share_data(const Tensor& one, const Tensor& other) { return !one.is_meta() && !other.is_meta(); }

// Operators

// As on any accelerator, a scalar may be on the CPU, and so may indices, whose type is Tensor?[].
void refuse_cpu_tensors(const OperatorHandle& op, const IValue& argument) {
  if (argument.isTensorList()) {
    for (const IValue& item : argument.toListRef()) refuse_cpu_tensors(op, item);
  } else if (argument.isTensor() && argument.toTensor().defined()) {
    const Tensor& tensor = argument.toTensor();
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, op.schema().name(), " got tensors on both npu and cpu");
  }
}

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    refuse_cpu_tensors(op, argument);
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// A CPU tensor stays as it is. Its collective goes to the group's backend for the CPU, which an HCCL group lacks.
IValue host_views(const IValue& argument, DispatchKeySet& keys) {
  if (argument.isTensor()) {
    if (argument.toTensor().is_cpu()) keys = DispatchKeySet(DispatchKey::CPU);
    return host_view(argument.toTensor());
  }
  if (!argument.isList()) return argument;
  auto items = argument.toList().copy();
  for (size_t i = 0; i < items.size(); i++) items.set(i, host_views(items.get(i), keys));
  return items;
}

// The group's backend for `npu` is gloo, which takes only CPU tensors.
void run_on_gloo(const OperatorHandle& op, Stack* stack) {
  DispatchKeySet keys = NPU_KEYS;
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); argument++) {
    *argument = host_views(*argument, keys);
  }
  op.redispatchBoxed(keys, stack);
}

}  // namespace

REGISTER_ALLOCATOR(NPU, &device_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(stand_in, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("bind", [](int64_t index) { bound_device = Device(NPU, index); });
  library.def("num_bytes_ever_allocated", [] { return num_bytes_ever_allocated; });
  library.def("most_bytes_in_use", [] { return most_bytes_in_use; });
  library.def("num_bytes_ever_pinned", [] { return num_bytes_ever_pinned; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", [](Tensor&, Stream) {});
  library.impl("_has_compatible_shallow_copy_type", can_share_data);
  // Views touch no data, so the CPU's own serve.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_share_data);
}

// BackendSelect comes before every device's kernel, so it also sees a collective of CPU tensors.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name :
       {"allreduce_", "allreduce_coalesced_", "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_",
        "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_base_", "broadcast_",
        "scatter_", "gather_", "send", "recv_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_gloo>());
  }
}
