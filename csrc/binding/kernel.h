// An operator's kernels, called with positional Python arguments.
#pragma once

#include <string>
#include <vector>

#include "binding/python.h"
#include "binding/registry.h"

namespace iou {

class Kernel {
 public:
  // The arguments of each call are the fields `input_names`, then the fields `output_names`.
  Kernel(const std::string& name, const std::vector<std::string>& input_names,
         const std::vector<std::string>& output_names);

  // Runs on the tensors' device: with torch's thread count, or on its current stream.
  void run(PyObject* const* objects, Py_ssize_t count) const;

 private:
  const Operator* operator_;
  std::vector<Field> fields_;
  std::vector<int> field_indices_;  // of each argument
  int input_count_;
};

// The indices in get_backend_names() that serve CPU and CUDA tensors; -1 for none.
extern int cpu_backend, cuda_backend;

}  // namespace iou
