// What the binding needs from the CUDA runtime, without its headers.
#pragma once

#include <stdexcept>
#include <utility>

namespace iou::cuda {

// Its message starts with the runtime's name for the error.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

int get_device();
void set_device(int device);

// The CUDA version of this build and the newest that the driver supports (0 if there is no driver),
// as 1000 * major + 10 * minor. Creates no context.
std::pair<int, int> get_versions();

}  // namespace iou::cuda
