// Gives torch a "cuda" device whose memory is the host's. This is only what Python cannot do: see __init__.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <sys/mman.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

using namespace c10;

static const Device kCard(kCUDA, 0);

// Memory ==============================================================================================================

// Serves the card's memory, or pinned host memory.
struct Memory : Allocator {
  static constexpr size_t kMappedFrom = 1 << 20;  // Pages that are never touched cost the host nothing.

  struct Block {
    Memory* owner;
    char* start;
    size_t size;
  };

  Device device;
  size_t held = 0;
  size_t peak = 0;
  size_t limit = SIZE_MAX;
  bool is_dry = false;
  std::map<const char*, size_t> sizes;
  mutable std::mutex mutex;

  explicit Memory(Device device) : device(device) {}

  DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, device};
    size = (size + 511) / 512 * 512;  // CUDA's caching allocator rounds so.
    std::lock_guard guard(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, held + size <= limit, "CUDA out of memory. Tried to allocate ", size, " bytes.");
    void* start = size < kMappedFrom
        ? aligned_alloc(512, size)
        : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (!is_dry) {
      memset(start, 0xff, std::min(size, kMappedFrom));  // This is NaN in every float type, so an early read shows.
    } else if (size < kMappedFrom) {
      memset(start, 0, size);
    }
    sizes[(char*)start] = size;
    held += size;
    peak = std::max(peak, held);
    return {start, new Block{this, (char*)start, size}, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block((Block*)context);
    std::lock_guard guard(block->owner->mutex);
    block->owner->sizes.erase(block->start);
    block->owner->held -= block->size;
    if (block->size < kMappedFrom) {
      free(block->start);
    } else {
      munmap(block->start, block->size);
    }
  }

  bool contains(const char* address) const {
    std::lock_guard guard(mutex);
    auto next = sizes.upper_bound(address);
    if (next == sizes.begin()) return false;
    auto [start, size] = *std::prev(next);
    return address < start + size;
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

// They are never destroyed, as tensors may outlive this library's statics.
static Memory& card_memory = *new Memory(kCard);
static Memory& pinned_memory = *new Memory(Device(kCPU));

// The same memory as a CPU tensor, which does not own it.
static at::Tensor on_host(const at::Tensor& tensor) {
  DataPtr data(tensor.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), nullptr, false);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

// The device ==========================================================================================================

// There is one device with one stream, and its work is always done.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  void synchronizeDevice(const DeviceIndex) const override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

struct CardGenerator : at::CPUGeneratorImpl {
  CardGenerator() { device_ = kCard; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.contains((const char*)address); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<CardGenerator>(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto generator = getNewGenerator(0);
    return generator;
  }
};

// Operators that make tensors or views, and launch no kernel ==========================================================

static at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
                        std::optional<bool>, std::optional<MemoryFormat> format) {
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &card_memory, keys, dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                                std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &card_memory, keys, dtype_or_default(dtype));
}

static void as_on_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                    "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
  }
}

// Python's side =======================================================================================================

static py::object* attention_chooser;

static int64_t choose_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                const std::optional<at::Tensor>& mask, double, bool is_causal, std::optional<double>,
                                bool) {
  py::gil_scoped_acquire gil;
  return (*attention_chooser)(q, k, v, mask, is_causal).cast<int64_t>();
}

PYBIND11_MODULE(shim, module) {
  impl::device_guard_impl_registry[(size_t)kCUDA].store(new Guard);
  new ((void*)&at::detail::getCUDAHooks()) Hooks;  // Importing torch has made the stock hooks, so they are overwritten.
  SetAllocator(kCUDA, &card_memory);

  py::class_<Memory>(module, "Memory")
      .def_readonly("held", &Memory::held)
      .def_readwrite("peak", &Memory::peak)
      .def_readwrite("limit", &Memory::limit)
      .def_readwrite("is_dry", &Memory::is_dry);
  module.attr("memory") = py::cast(&card_memory, py::return_value_policy::reference);
  module.def("on_host", on_host);
  module.def("resize_storage", [](const Storage& storage, size_t size) {
    storage.set_data_ptr_noswap(card_memory.allocate(size));
    storage.set_nbytes(size);
  });
  module.def("set_attention_chooser", [](py::object chooser) {
    attention_chooser = new py::object(chooser);
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  });
}
