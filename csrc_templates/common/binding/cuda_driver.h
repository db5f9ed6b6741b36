// The few CUDA driver functions that a launch needs. They are found at run time, so a binding
// builds without the toolkit's headers and loads without a GPU.
#pragma once

#include <dlfcn.h>

#include "common/binding/errors.h"

namespace cake::cuda {

using Result = int;
using Handle = void*;  // a context, library, kernel, function or stream

constexpr int kDeviceMultiprocessors = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
constexpr int kDeviceMaxSharedBytes = 97;   // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
constexpr int kDeviceMajor = 75;            // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
constexpr int kFunctionMaxThreads = 0;      // CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
constexpr int kFunctionStaticSharedBytes = 1;  // CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
constexpr int kFunctionMaxSharedBytes = 8;     // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kCaptureModeRelaxed = 2;         // CU_STREAM_CAPTURE_MODE_RELAXED
constexpr int kLaunchProgrammatic = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

// CUlaunchAttribute
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

// CUlaunchConfig
struct LaunchConfig {
  u32 grid[3];
  int block[3], shared_bytes;
  Handle stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  u32 attribute_count = 0;
};

inline void* find_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) fail("ToolchainError", "cannot load the CUDA driver, libcuda.so.1");
  void* const symbol = dlsym(library, name);
  if (!symbol) fail("ToolchainError", "the CUDA driver lacks %s; CUDA 12 or later is needed", name);
  return symbol;
}

template <class... Args>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), unchecked(reinterpret_cast<Result (*)(Args...)>(find_symbol(name))) {}

  void operator()(Args... args) const { check(unchecked(args...)); }

  void check(Result result) const {
    if (result) {
      const char* text = "unknown error";
      Function<Result, const char**>("cuGetErrorString").unchecked(result, &text);
      fail("CakeJitError", "%s failed with CUDA error %d: %s", name_, result, text);
    }
  }

 private:
  const char* name_;

 public:
  Result (*const unchecked)(Args...);
};

struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*> get_version{"cuDriverGetVersion"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<int*, int, int> get_device_attribute{"cuDeviceGetAttribute"};
  Function<Handle*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<int*> get_current_device{"cuCtxGetDevice"};
  Function<Handle> push_context{"cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned> load_library{
      "cuLibraryLoadData"};
  Function<Handle*, Handle, const char*> get_kernel{"cuLibraryGetKernel"};
  Function<Handle*, Handle> get_function{"cuKernelGetFunction"};
  Function<int*, int, Handle> get_function_attribute{"cuFuncGetAttribute"};
  Function<int, int, Handle, int> set_kernel_attribute{"cuKernelSetAttribute"};
  Function<const LaunchConfig*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace cake::cuda
