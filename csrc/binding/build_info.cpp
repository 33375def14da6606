#include "binding/build_info.h"

namespace iou {

const char* const kSourceHash = IOU_SOURCE_HASH;
const char* const kCudaArchitectures = IOU_CUDA_ARCHITECTURES;
const bool kIsCudaDisabled = IOU_CUDA_DISABLED;

}  // namespace iou
