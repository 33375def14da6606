// The operators under csrc/ops/, and the back ends that they are compiled for.
#pragma once

#include <span>
#include <vector>

#include "binding/argument.h"

namespace iou {

struct Operator {
  const char* name;
  std::vector<Field> (*get_fields)();
  // `arguments` are in the order of the fields. `backend` indexes get_backend_names().
  void (*run)(const Argument* const* arguments, int backend, const ExecutionContext& context);
};

std::span<const Operator> get_operators();

// The instruction sets, slowest first, then "cuda" if it is built or emulated.
std::span<const char* const> get_backend_names();

// Whether this processor has the instruction set.
bool is_supported_cpu_backend(const char* name);

}  // namespace iou
