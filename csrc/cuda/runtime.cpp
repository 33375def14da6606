#include "cuda/runtime.h"

#include <string>

#include "cuda/launch.h"

namespace iou::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw Error(std::string(cudaGetErrorName(status)) + ": " + cudaGetErrorString(status));
}

#ifdef IOU_WITH_CUDA
int get_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

void set_device(int device) { check(cudaSetDevice(device)); }

std::pair<int, int> get_versions() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  return {CUDART_VERSION, driver};
}
#endif

}  // namespace iou::cuda
