// Settings of the build. They have a file of their own because they change with every edit.
#pragma once

namespace iou {

extern const char* const kSourceHash;
extern const char* const kCudaArchitectures;
extern const bool kIsCudaDisabled;

}  // namespace iou
