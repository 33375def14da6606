#include <string_view>

#include "binding/registry.h"

namespace iou {

bool is_supported_cpu_backend(const char* name) {
  const std::string_view backend = name;
#ifdef __x86_64__
  // These also test whether the system saves the wider registers. Every AVX2 processor has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (backend == "avx2") return has_avx2;
  if (backend == "avx512") {
    return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return backend == "baseline" || backend == "neon";
}

}  // namespace iou
