// The Python module.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string_view>

#include "binding/build_info.h"
#include "binding/kernel.h"
#include "cuda/runtime.h"

namespace py = pybind11;

namespace iou {
namespace {

using FastFunction = PyObject*(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

// The functions on the path of every call are METH_FASTCALL, which saves pybind11's dispatch.
template <FastFunction Function>
py::object make_fast_function(const char* name, py::handle self = {}) {
  FastFunction* const guarded = [](PyObject* self, PyObject* const* arguments,
                                   Py_ssize_t count) -> PyObject* {
    try {
      return Function(self, arguments, count);
    } catch (const PythonError&) {
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::out_of_range& error) {
      PyErr_SetString(PyExc_IndexError, error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition = {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded)), METH_FASTCALL,
      nullptr};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

PyObject* run_kernel(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  static_cast<const Kernel*>(PyCapsule_GetPointer(self, nullptr))->run(arguments, count);
  Py_RETURN_NONE;
}

PyObject* test_direct_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return PyBool_FromLong(!is_dispatcher_intercepted() &&
                         std::all_of(arguments, arguments + count, is_plain));
}

PyObject* test_cpu_one(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return PyBool_FromLong(count == 1 && is_cpu_one(arguments[0]) && !is_dispatcher_intercepted());
}

PyObject* describe_box_pair(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4) throw std::invalid_argument("expected two tensors, a core rank and a box size");
  return describe_boxes(arguments[0], arguments[1], static_cast<int>(PyLong_AsLong(arguments[2])),
                        PyLong_AsLong(arguments[3]));
}

py::object bind_kernel(const std::string& name, const std::vector<std::string>& input_names,
                       const std::vector<std::string>& output_names) {
  const py::capsule kernel(new Kernel(name, input_names, output_names),
                           [](void* pointer) { delete static_cast<Kernel*>(pointer); });
  return make_fast_function<run_kernel>("kernel", kernel);
}

void initialize(const py::kwargs& objects) {
  const auto take = [&](const char* name) { return py::object(objects[name]).release().ptr(); };
  torch.api = py::capsule(objects["exchange_api"]).get_pointer<const DLPackExchangeAPI>();
  if (torch.api->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error("torch uses another major version of DLPack than this build of iou_ext");
  }
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(take("tensor_type"));
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(take("parameter_type"));
  torch.is_neg = take("is_neg");
  torch.get_storage = take("get_storage");
  torch.get_storage_size = take("get_storage_size");
  torch.get_storage_offset = take("get_storage_offset");
  torch.interception_tests = take("interception_tests");
  torch.forward_ad_globals = take("forward_ad_globals");
  torch.forward_ad_level_name = take("forward_ad_level_name");
  torch.is_functorch_active = take("is_functorch_active");
  torch.float32 = take("float32");
  torch.float64 = take("float64");
  torch.get_thread_count = take("get_thread_count");
  torch.device_guard = take("device_guard");
  torch.raise_cuda_error = take("raise_cuda_error");
}

// {operator: {field: its choices}}
py::dict describe_operators() {
  py::dict operators;
  for (const Operator& op : get_operators()) {
    py::dict fields;
    for (const Field& field : op.get_fields()) {
      fields[field.name] =
          std::vector<std::string>(field.choices, field.choices + field.choice_count);
    }
    operators[op.name] = fields;
  }
  return operators;
}

}  // namespace
}  // namespace iou

PYBIND11_MODULE(_iou_ext, module) {
  using namespace iou;
  py::dict cpu_backends;
  for (int index = 0; const char* name : get_backend_names()) {
    if (is_supported_cpu_backend(name)) cpu_backends[name] = index;
    if (std::string_view(name) == "cuda") cuda_backend = index;
    ++index;
  }
#ifdef IOU_EMULATE_CUDA
  module.attr("cpu_backends") = py::dict(py::arg("emulated-cuda") = cuda_backend, **cpu_backends);
#else
  module.attr("cpu_backends") = cpu_backends;
#endif
#ifdef IOU_WITH_CUDA
  module.def("get_cuda_versions", cuda::get_versions);
#endif
  module.def("initialize", initialize);
  module.def("set_cpu_backend", [](int index) { cpu_backend = index; });
  module.def("bind_kernel", bind_kernel);
  module.def("describe_operators", describe_operators);
  module.attr("can_call_directly") = make_fast_function<test_direct_call>("can_call_directly");
  module.attr("is_direct_cpu_one") = make_fast_function<test_cpu_one>("is_direct_cpu_one");
  module.attr("describe_boxes") = make_fast_function<describe_box_pair>("describe_boxes");
  module.attr("cuda_architectures") = kCudaArchitectures;
  module.attr("is_cuda_disabled") = kIsCudaDisabled;
  module.attr("source_hash") = kSourceHash;
  module.attr("max_pair_count") = static_cast<int64_t>(kMaxPairCount);
  module.attr("max_rank") = kMaxRank;
}
