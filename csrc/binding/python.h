// torch tensors through the DLPack exchange API, which needs neither torch's headers nor its
// libraries.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>

#include <exception>

#include "binding/argument.h"

namespace iou {

// Thrown where a Python exception is already set.
struct PythonError : std::exception {};

// Owns one reference.
class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {
    if (!object) throw PythonError();
  }
  Reference(const Reference&) = delete;
  ~Reference() { Py_DECREF(object_); }
  PyObject* get() const { return object_; }

 private:
  PyObject* object_;
};

// What the module uses of torch. `initialize` fills it from Python, and it lives for the process.
struct Torch {
  const DLPackExchangeAPI* api;
  PyTypeObject *tensor_type, *parameter_type;
  PyObject *is_neg, *get_storage, *get_storage_size, *get_storage_offset;
  PyObject* interception_tests;  // a tuple of callables
  PyObject *forward_ad_globals, *forward_ad_level_name;
  PyObject* is_functorch_active;
  PyObject *float32, *float64;
  PyObject *get_thread_count, *device_guard, *raise_cuda_error;
};
extern Torch torch;

// Describes a tensor, a number, a string or a sequence of numbers. Sets `device` for a tensor.
void convert_argument(PyObject* object, Argument& argument, DLDevice& device);

// Raises if the tensor's elements lie outside its storage, as they do once that has been freed.
void check_storage(PyObject* object, const Argument& tensor, const char* name);

// Whether the kernels can read the object as it is: an exact Tensor or Parameter, strided, on a
// device with kernels, with no lazy negation or zero. Anything that is not a tensor passes too.
bool is_plain(PyObject* object);

// Whether a transform, a dispatch mode or a tracer must see each operator.
bool is_dispatcher_intercepted();

// Whether the object is a plain CPU scalar of value 1.
bool is_cpu_one(PyObject* object);

// The shape of the pairs and the result's dtype, for valid plain boxes with equal batch dimensions:
// rows (core rank 1) or sets (core rank 2). None in every other case, which Python then examines.
PyObject* describe_boxes(PyObject* a, PyObject* b, int core_rank, int64_t box_size);

}  // namespace iou
