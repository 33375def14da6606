#include "binding/kernel.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "binding/binder.h"
#include "cuda/runtime.h"

namespace iou {

int cpu_backend = -1, cuda_backend = -1;

namespace {

// Scratch memory from torch's allocator, which orders its reuse by stream and knows CUDA graphs.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(DLDevice device) : device_(device) {}
  ~ScratchAllocator() {
    for (DLManagedTensorVersioned* tensor : tensors_) tensor->deleter(tensor);
  }

  static void* allocate(void* pointer, int64_t size) {
    auto& self = *static_cast<ScratchAllocator*>(pointer);
    DLTensor prototype = {nullptr, self.device_, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
    DLManagedTensorVersioned* tensor = nullptr;
    std::string error;
    const auto set_error = [](void* error, const char*, const char* message) {
      *static_cast<std::string*>(error) = message;
    };
    if (torch.api->managed_tensor_allocator(&prototype, &tensor, &error, set_error) != 0) {
      throw std::runtime_error(error);
    }
    self.tensors_.push_back(tensor);
    return static_cast<char*>(tensor->dl_tensor.data) + tensor->dl_tensor.byte_offset;
  }

 private:
  DLDevice device_;
  std::vector<DLManagedTensorVersioned*> tensors_;
};

class GilRelease {
 public:
  ~GilRelease() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// torch switches the device and restores it, because unlike cudaSetDevice it does so without
// creating a context on the previous device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device)
      : guard_(PyObject_CallFunction(torch.device_guard, "i", device)) {
    Reference(PyObject_CallMethod(guard_.get(), "__enter__", nullptr));
  }
  ~DeviceGuard() {
    Py_XDECREF(PyObject_CallMethod(guard_.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

 private:
  Reference guard_;
};

void launch(const Operator& op, const Argument* const* arguments, int backend, DLDevice device,
            int thread_count, void* stream) {
  ScratchAllocator allocator(device);
  const GilRelease release;
  op.run(arguments, backend, {thread_count, stream, &allocator, ScratchAllocator::allocate});
}

[[noreturn]] void raise_cuda_error(const char* message, DLDevice device) {
  Reference(PyObject_CallFunction(torch.raise_cuda_error, "zi", message, device.device_id));
  throw std::logic_error("raise_cuda_error returned");
}

void launch_on_gpu([[maybe_unused]] const Operator& op,
                   [[maybe_unused]] const Argument* const* arguments, DLDevice device) {
#ifdef IOU_WITH_CUDA
  try {
    void* stream = nullptr;
    if (torch.api->current_work_stream(kDLCUDA, device.device_id, &stream)) throw PythonError();
    std::optional<DeviceGuard> guard;
    if (cuda::get_device() != device.device_id) {
      guard.emplace(device.device_id);
      cuda::set_device(device.device_id);
    }
    launch(op, arguments, cuda_backend, device, 1, stream);
  } catch (const cuda::Error& error) {
    raise_cuda_error(error.what(), device);
  }
#else
  raise_cuda_error(nullptr, device);
#endif
}

}  // namespace

Kernel::Kernel(const std::string& name, const std::vector<std::string>& input_names,
               const std::vector<std::string>& output_names)
    : input_count_(static_cast<int>(input_names.size())) {
  const auto find = [](const auto& entries, const std::string& name) {
    const auto entry = std::ranges::find_if(entries, [&](auto& e) { return name == e.name; });
    if (entry == entries.end()) throw std::invalid_argument("no operator or field named " + name);
    return static_cast<int>(entry - entries.begin());
  };
  operator_ = &get_operators()[find(get_operators(), name)];
  fields_ = operator_->get_fields();
  for (const auto* names : {&input_names, &output_names}) {
    for (const std::string& field : *names) field_indices_.push_back(find(fields_, field));
  }
}

void Kernel::run(PyObject* const* objects, Py_ssize_t count) const {
  if (count != std::ssize(field_indices_)) {
    throw std::invalid_argument(std::string(operator_->name) + " got " + std::to_string(count) +
                                " arguments; expected " + std::to_string(field_indices_.size()));
  }
  Argument storage[Binder::kMaxFields];
  const Argument* arguments[Binder::kMaxFields] = {};
  std::optional<DLDevice> common_device;
  for (int i = 0; i < count; ++i) {
    if (objects[i] == Py_None) continue;
    const int field = field_indices_[i];
    DLDevice device;
    convert_argument(objects[i], storage[field], device);
    arguments[field] = &storage[field];
    if (storage[field].type != Argument::Type::tensor) continue;
    if (i < input_count_) check_storage(objects[i], storage[field], fields_[field].name);
    if (!common_device) common_device = device;
    if (device.device_type != common_device->device_type ||
        device.device_id != common_device->device_id) {
      throw std::invalid_argument(std::string(fields_[field].name) +
                                  " must be on the same device as the other tensors");
    }
  }

  const DLDevice device = common_device.value();
  if (device.device_type == kDLCUDA) return launch_on_gpu(*operator_, arguments, device);
  if (device.device_type != kDLCPU) throw std::invalid_argument("the device has no kernels");
  const long thread_count =
      PyLong_AsLong(Reference(PyObject_CallNoArgs(torch.get_thread_count)).get());
  launch(*operator_, arguments, cpu_backend, device, static_cast<int>(thread_count), nullptr);
}

}  // namespace iou
