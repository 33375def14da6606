# setup.py drives this file. It chooses the CUDA compiler and architectures.
cmake_minimum_required(VERSION 3.30)
project(iou_ext LANGUAGES CXX)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_isas baseline avx2 avx512)
else()
  set(default_isas neon)
endif()
set(IOU_ISAS "${default_isas}" CACHE STRING "The instruction sets to build, slowest first, or none")
set(IOU_DLPACK_DIRECTORY "" CACHE PATH "The directory that holds dlpack/dlpack.h")
set(IOU_SOURCE_HASH "" CACHE STRING "Hash of csrc/, by which the package detects a stale build")
set(IOU_CUDA_ARCHITECTURES "" CACHE STRING "Such as sm_80;sm_90;compute_90. Empty: no CUDA")
option(IOU_CUDA_DISABLED "CUDA was left out on purpose" OFF)
option(IOU_STRICT "Treat warnings as errors" OFF)
option(IOU_EMULATE "Add the CUDA kernels on an emulated GPU, as a CPU back end" OFF)
option(IOU_SANITIZE "Build with ASan and UBSan" OFF)
option(IOU_DRIVER "Build the stand-alone test program instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${IOU_STRICT})
include_directories(csrc)

if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "iou_ext needs GCC or Clang: its kernels use their vector types.")
endif()

# Contracted multiply-adds would round the two boxes differently: identical boxes would miss a loss
# of exactly 0, and anchors that tie would not.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
if(IOU_SANITIZE)
  # Optimising the instrumented code takes longer than it saves.
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(binding OBJECT
  csrc/binding/binder.cpp csrc/binding/registry.cpp csrc/cpu/isa_detection.cpp
  csrc/cpu/thread_pool.cpp)
target_include_directories(binding PRIVATE ${CMAKE_BINARY_DIR})
if(IOU_DRIVER)
  add_executable(_iou_ext tests/native/driver.cpp)
  target_link_options(_iou_ext PRIVATE -static)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_iou_ext NO_EXTRAS
    csrc/binding/module.cpp csrc/binding/kernel.cpp csrc/binding/python.cpp
    csrc/binding/build_info.cpp)
  target_include_directories(_iou_ext SYSTEM PRIVATE ${IOU_DLPACK_DIRECTORY})
  list(JOIN IOU_CUDA_ARCHITECTURES " " architectures)
  set_property(SOURCE csrc/binding/build_info.cpp PROPERTY COMPILE_DEFINITIONS
    IOU_SOURCE_HASH="${IOU_SOURCE_HASH}"
    IOU_CUDA_ARCHITECTURES="${architectures}"
    IOU_CUDA_DISABLED=$<BOOL:${IOU_CUDA_DISABLED}>)
  set_property(SOURCE csrc/binding/module.cpp PROPERTY COMPILE_OPTIONS -O1)
endif()
target_link_libraries(_iou_ext PRIVATE binding)

# One copy of the kernels, in the namespace iou::<name>.
function(add_backend name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_definitions(${name} PRIVATE IOU_TARGET=${name})
  target_link_libraries(_iou_ext PRIVATE ${name})
  set(backend_list "${backend_list} X(${name})" PARENT_SCOPE)
endfunction()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/ops/*/cpu.cpp)
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
list(REMOVE_ITEM IOU_ISAS none)
foreach(isa ${IOU_ISAS})
  add_backend(${isa} ${cpu_sources} csrc/cpu/staging.cpp)
  target_compile_options(${isa} PRIVATE ${${isa}_flags})
endforeach()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/ops/*/cuda.cu)
list(APPEND cuda_sources csrc/cuda/runtime.cpp)
if(IOU_EMULATE)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  add_backend(cuda ${cuda_sources} tests/native/emulator.cpp)
  target_include_directories(cuda PRIVATE tests/native)
  target_compile_definitions(cuda PRIVATE IOU_MAX_BLOCKS=5 IOU_MAX_COST_BYTES=20000 IOU_EMULATE_CUDA)
  target_compile_options(cuda PRIVATE -Wno-unknown-pragmas -O0)
  target_compile_definitions(_iou_ext PRIVATE IOU_EMULATE_CUDA)
elseif(IOU_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  add_backend(cuda ${cuda_sources})
  set_target_properties(cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  set_target_properties(_iou_ext PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(cuda PRIVATE IOU_WITH_CUDA)
  target_compile_definitions(_iou_ext PRIVATE IOU_WITH_CUDA)
  # Our copy of the CUDA runtime must not interpose torch's, nor the reverse.
  target_link_options(_iou_ext PRIVATE LINKER:--exclude-libs,ALL)

  # The kernels use nothing that is particular to one GPU, so one pass through the front end, for
  # the oldest, serves them all.
  list(GET IOU_CUDA_ARCHITECTURES 0 oldest)
  string(REPLACE sm_ compute_ oldest ${oldest})
  set(nvcc_flags --fmad=false --threads=0 -Xfatbin=-compress-all)
  foreach(architecture ${IOU_CUDA_ARCHITECTURES})
    if(architecture MATCHES "^sm_[0-9]+$")
      list(APPEND nvcc_flags -gencode=arch=${oldest},code=${architecture})
    else()
      string(REPLACE sm_ compute_ virtual ${architecture})
      list(APPEND nvcc_flags -gencode=arch=${virtual},code=${architecture})
    endif()
  endforeach()
  target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
endif()

# Each directory csrc/ops/foo_bar is an operator, whose params.h declares iou::FooBarParams.
file(GLOB operator_headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/csrc csrc/ops/*/params.h)
foreach(header ${operator_headers})
  string(REGEX REPLACE "ops/(.*)/params.h" "\\1" name ${header})
  string(REPLACE "_" ";" words ${name})
  set(type "")
  foreach(word ${words})
    string(SUBSTRING ${word} 0 1 initial)
    string(SUBSTRING ${word} 1 -1 rest)
    string(TOUPPER ${initial} initial)
    string(APPEND type ${initial}${rest})
  endforeach()
  string(APPEND operator_includes "#include \"${header}\"\n")
  string(APPEND operator_list " X(${name}, ${type}Params)")
endforeach()
file(CONFIGURE OUTPUT operators.h CONTENT "${operator_includes}
#define IOU_FOR_EACH_OPERATOR(X)${operator_list}
#define IOU_FOR_EACH_BACKEND(X)${backend_list}
")
