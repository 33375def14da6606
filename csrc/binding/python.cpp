#include "binding/python.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>

namespace iou {

Torch torch;

namespace {

std::optional<DType> convert_dtype(DLDataType type) {
  if (type.lanes != 1) return {};
  const int bits = type.bits;
  const int width_index = bits == 64 ? 0 : bits == 32 ? 1 : bits == 16 ? 2 : bits == 8 ? 3 : -1;
  if (type.code == kDLFloat && bits == 32) return DType::f32;
  if (type.code == kDLFloat && bits == 64) return DType::f64;
  if (type.code == kDLFloat && bits == 16) return DType::f16;
  if (type.code == kDLBfloat) return DType::bf16;
  if (type.code == kDLBool) return DType::boolean;
  if (type.code == kDLInt && width_index >= 0) return DType(int(DType::i64) + width_index);
  if (type.code == kDLUInt && width_index >= 0) return DType(int(DType::u64) + width_index);
  return {};
}

bool has_plain_type(PyObject* object) {
  return Py_IS_TYPE(object, torch.tensor_type) || Py_IS_TYPE(object, torch.parameter_type);
}

// Sparse, nested, meta and storage-less tensors cannot be exported.
bool try_export(PyObject* object, DLTensor& tensor) {
  if (!has_plain_type(object)) return false;
  if (torch.api->dltensor_from_py_object_no_sync(object, &tensor) == 0) return true;
  PyErr_Clear();
  return false;
}

// True for two tensors of numbers on one device, whose shapes are equal but for the last
// `core_rank` dimensions.
bool try_export_pair(PyObject* a, PyObject* b, int core_rank, DLTensor& first, DLTensor& second) {
  const auto is_numeric = [](const DLTensor& tensor) {
    return convert_dtype(tensor.dtype).value_or(DType::boolean) != DType::boolean;
  };
  return try_export(a, first) && try_export(b, second) && is_numeric(first) && is_numeric(second) &&
         first.device.device_type == second.device.device_type &&
         first.device.device_id == second.device.device_id && first.ndim == second.ndim &&
         first.ndim >= core_rank &&
         std::equal(first.shape, first.shape + first.ndim - core_rank, second.shape);
}

double convert_number(PyObject* object) {
  const double number = PyFloat_AsDouble(object);
  if (number == -1 && PyErr_Occurred()) throw PythonError();
  return number;
}

int64_t call_for_integer(PyObject* function, PyObject* argument) {
  return PyLong_AsLongLong(Reference(PyObject_CallOneArg(function, argument)).get());
}

}  // namespace

void convert_argument(PyObject* object, Argument& argument, DLDevice& device) {
  if (PyUnicode_Check(object)) {
    argument.type = Argument::Type::string;
    argument.string = PyUnicode_AsUTF8(object);
    if (!argument.string) throw PythonError();
  } else if (PyObject_TypeCheck(object, torch.tensor_type)) {
    DLTensor tensor;
    if (torch.api->dltensor_from_py_object_no_sync(object, &tensor) != 0) throw PythonError();
    const std::optional<DType> dtype = convert_dtype(tensor.dtype);
    if (!dtype) throw std::invalid_argument("a tensor has a dtype that the kernels cannot read");
    argument.type = Argument::Type::tensor;
    argument.count = tensor.ndim;
    argument.data = tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
    argument.dtype = *dtype;
    argument.sizes = tensor.shape;
    argument.strides = tensor.strides;
    device = tensor.device;
  } else if (PyTuple_Check(object) || PyList_Check(object)) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
    if (count > Argument::kMaxNumbers) throw std::invalid_argument("a list of numbers is too long");
    argument.type = Argument::Type::numbers;
    argument.count = static_cast<int>(count);
    std::transform(PySequence_Fast_ITEMS(object), PySequence_Fast_ITEMS(object) + count,
                   argument.numbers, convert_number);
  } else {
    argument.type = Argument::Type::number;
    argument.numbers[0] = convert_number(object);
  }
}

void check_storage(PyObject* object, const Argument& tensor, const char* name) {
  if (tensor.count_elements() == 0) return;
  int64_t end = call_for_integer(torch.get_storage_offset, object) + 1;
  for (int dim = 0; dim < tensor.count; ++dim) end += (tensor.sizes[dim] - 1) * tensor.strides[dim];
  const Reference storage(PyObject_CallOneArg(torch.get_storage, object));
  const int64_t expected = end * get_element_size(tensor.dtype);
  const int64_t actual = tensor.data ? call_for_integer(torch.get_storage_size, storage.get()) : 0;
  if (actual >= expected) return;
  throw std::invalid_argument(std::string(name) + " spans " + std::to_string(expected) +
                              " bytes of a storage that has " + std::to_string(actual) +
                              "; the storage was freed or resized");
}

bool is_plain(PyObject* object) {
  DLTensor tensor;
  if (!try_export(object, tensor)) return !PyObject_TypeCheck(object, torch.tensor_type);
  const bool is_empty = std::count(tensor.shape, tensor.shape + tensor.ndim, 0) != 0;
  return (tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDA) &&
         tensor.ndim <= kMaxRank + 1 && (tensor.data || is_empty) &&
         Reference(PyObject_CallOneArg(torch.is_neg, object)).get() == Py_False;
}

bool is_dispatcher_intercepted() {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(torch.interception_tests); ++i) {
    const Reference result(PyObject_CallNoArgs(PyTuple_GET_ITEM(torch.interception_tests, i)));
    if (PyObject_IsTrue(result.get())) return true;
  }
  return PyLong_AsLong(PyDict_GetItem(torch.forward_ad_globals, torch.forward_ad_level_name)) >= 0;
}

bool is_cpu_one(PyObject* object) {
  DLTensor tensor;
  if (!try_export(object, tensor) || tensor.ndim != 0 || tensor.device.device_type != kDLCPU ||
      !tensor.data || convert_dtype(tensor.dtype) != DType::f32) {
    return false;
  }
  // The address of a view into freed storage is its offset, so that is tested before the read.
  constexpr float kOne = 1;
  return call_for_integer(torch.get_storage_offset, object) == 0 &&
         std::memcmp(tensor.data, &kOne, sizeof kOne) == 0 && is_plain(object);
}

PyObject* describe_boxes(PyObject* a, PyObject* b, int core_rank, int64_t box_size) {
  // Exporting a tensor of torch.func fails, and its exception would cost more than the whole call.
  if (Reference(PyObject_CallNoArgs(torch.is_functorch_active)).get() == Py_True) Py_RETURN_NONE;
  DLTensor first, second;
  if (!try_export_pair(a, b, core_rank, first, second) || core_rank < 1 ||
      first.shape[first.ndim - 1] != box_size || second.shape[first.ndim - 1] != box_size) {
    Py_RETURN_NONE;
  }
  // The batch dimensions, then for two sets of boxes their sizes.
  const int rank = first.ndim - 1;
  const Reference shape(PyTuple_New(rank + (core_rank > 1)));
  double pair_count = 1;
  for (int dim = 0; dim < PyTuple_GET_SIZE(shape.get()); ++dim) {
    const int64_t size = dim < rank ? first.shape[dim] : second.shape[rank - 1];
    pair_count *= static_cast<double>(size);
    PyTuple_SET_ITEM(shape.get(), dim, Py_NewRef(Reference(PyLong_FromLongLong(size)).get()));
  }
  if (pair_count > kMaxPairCount) Py_RETURN_NONE;
  const bool is_float64 =
      convert_dtype(first.dtype) == DType::f64 || convert_dtype(second.dtype) == DType::f64;
  return PyTuple_Pack(2, shape.get(), is_float64 ? torch.float64 : torch.float32);
}

}  // namespace iou
