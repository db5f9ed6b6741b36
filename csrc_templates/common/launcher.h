// Loads a compiled program, and launches its kernels on the GPU or the CPU.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <string>

#include "common/binding/cuda_driver.h"

namespace cake {

// The arguments of a family's `bind`: the device's type and index, the code, then a name and a
// value for each constant of config.h.
class Program {
 public:
  explicit Program(tvm::ffi::PackedArgs args) : args_(args) {
    if (args.size() < 3 || args.size() % 2 == 0) {
      fail("TypeError", "bind takes a device type, an index, the code, and name-value pairs");
    }
  }

  DLDevice device() const { return {DLDeviceType(args_[0].cast<int>()), args_[1].cast<int>()}; }

  // A cubin, or the path of a shared library.
  std::string code() const { return args_[2].cast<tvm::ffi::Bytes>(); }

  template <class T>
  T constant(const char* name) const {
    for (int i = 3; i < args_.size(); i += 2) {
      if (args_[i].cast<tvm::ffi::String>() == name) return args_[i + 1].cast<T>();
    }
    fail("ValueError", "the program has no constant named %s", name);
  }

  bool flag(const char* name) const { return constant<bool>(name); }
  int number(const char* name) const { return constant<int>(name); }
  std::string word(const char* name) const { return constant<std::string>(name); }
  Dtype dtype(const char* name) const { return dtype_named(word(name).c_str()); }

 private:
  tvm::ffi::PackedArgs args_;
};

class CudaDevice {
 public:
  explicit CudaDevice(const Program& program) : CudaDevice(program.device().device_id) {}
  explicit CudaDevice(int index) : index_(index) {
    cuda::driver().init(0);
    cuda::driver().get_device(&handle_, index);
    cuda::driver().retain_primary_context(&context_, handle_);
  }

  int handle() const { return handle_; }
  int multiprocessors() const { return attribute(cuda::kDeviceMultiprocessors); }
  int max_shared_bytes() const { return attribute(cuda::kDeviceMaxSharedBytes); }
  cuda::Handle current_stream() const { return TVMFFIEnvGetStream(kDLCUDA, index_); }

  // Graphs capture a programmatic dependent launch from CUDA 12.3.
  bool has_pdl() const {
    int version;
    cuda::driver().get_version(&version);
    return version >= 12030 && attribute(cuda::kDeviceMajor) >= 9;
  }

  // Makes the device current for a scope, where the thread has another one or none yet.
  class Selected {
   public:
    explicit Selected(const CudaDevice& device) {
      int current;
      pushed_ = cuda::driver().get_current_device.unchecked(&current) || current != device.handle_;
      if (pushed_) cuda::driver().push_context(device.context_);
    }
    ~Selected() {
      cuda::Handle popped;
      if (pushed_) cuda::driver().pop_context.unchecked(&popped);
    }

   private:
    bool pushed_;
  };

 private:
  int attribute(int which) const {
    int value;
    cuda::driver().get_device_attribute(&value, which, handle_);
    return value;
  }

  int index_, handle_;
  cuda::Handle context_;
};

// Lets a scope load code while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuda::driver().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { cuda::driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = cuda::kCaptureModeRelaxed;
};

// `__global__ void name(Args)`. It stays loaded for good, since a captured graph may hold it.
template <class Args, bool kPdl = false>
class CudaKernel {
 public:
  CudaKernel(const Program& program, const char* name, BlockShape block)
      : device_(program), block_(block), uses_pdl_(kPdl && device_.has_pdl()) {
    const cuda::Driver& driver = cuda::driver();
    const CudaDevice::Selected selected(device_);
    const RelaxedCapture relaxed;
    cuda::Handle library, function;
    driver.load_library(&library, program.code().data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    driver.get_kernel(&kernel_, library, name);
    driver.get_function(&function, kernel_);  // loads it now rather than at the first launch

    const int max_shared_bytes = device_.max_shared_bytes();
    int max_threads, static_bytes;
    driver.get_function_attribute(&static_bytes, cuda::kFunctionStaticSharedBytes, function);
    driver.get_function_attribute(&max_threads, cuda::kFunctionMaxThreads, function);
    if (block.threads > max_threads || static_bytes + block.shared_bytes > max_shared_bytes) {
      fail("RouteError",
           "%s needs %d threads and %d bytes of shared memory a block, but this GPU allows it %d "
           "and %d; route it to a smaller tile",
           name, block.threads, static_bytes + block.shared_bytes, max_threads, max_shared_bytes);
    }
    driver.set_kernel_attribute(cuda::kFunctionMaxSharedBytes, block.shared_bytes, kernel_,
                                device_.handle());
  }

  void launch(Grid grid, const Args& args) const { launch(grid, block_, args); }

  // With a block no larger than the one that it was loaded for.
  void launch(Grid grid, BlockShape block, Args args) const {
    if (grid.x > Grid::kMaxX || grid.y > Grid::kMaxYZ || grid.z > Grid::kMaxYZ) {
      fail("ValueError", "the input needs a grid of %llu x %llu x %llu, which is too large", grid.x,
           grid.y, grid.z);
    }
    const CudaDevice::Selected selected(device_);
    static constexpr cuda::LaunchAttribute kProgrammatic{cuda::kLaunchProgrammatic, {1}};
    const cuda::LaunchConfig config{{u32(grid.x), u32(grid.y), u32(grid.z)},
                                    {block.threads, block.teams, 1},
                                    block.shared_bytes,
                                    device_.current_stream(),
                                    &kProgrammatic,
                                    uses_pdl_};
    void* pointers[] = {&args};
    cuda::driver().launch(&config, kernel_, pointers, nullptr);
  }

 protected:
  CudaDevice device_;
  BlockShape block_;
  bool uses_pdl_;
  cuda::Handle kernel_;
};

// With programmatic dependent launch: it may start while the stream's last kernel still runs, so it
// must call `wait_for_previous_kernel`.
template <class Args>
using PdlKernel = CudaKernel<Args, true>;

// `extern "C" void name(const Args&, bool may_use_threads)`.
template <class Args>
class CpuKernel {
 public:
  CpuKernel(const Program& program, const char* name) {
    void* const library = dlopen(program.code().c_str(), RTLD_NOW | RTLD_LOCAL);
    void* const symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) fail("CakeJitError", "cannot load %s: %s", name, dlerror());
    kernel_ = reinterpret_cast<decltype(kernel_)>(symbol);

    [[maybe_unused]] static const bool registered = survive_forks(library);
  }

  void launch(const Args& args) const { kernel_(args, !lost_threads_); }

 private:
  // A forked child would inherit libgomp's pool without its threads, and wait for them for ever.
  // So would PyTorch's kernels, which share the pool. It is therefore released before a fork, and
  // each process makes its own on demand. Where that fails, the child keeps to one thread.
  static bool survive_forks(void* library) {
    constexpr int kPauseSoft = 1;
    static const auto pause =
        reinterpret_cast<int (*)(int)>(dlsym(library, "omp_pause_resource_all"));
    static const auto set_threads =
        reinterpret_cast<void (*)(int)>(dlsym(library, "omp_set_num_threads"));
    static thread_local bool released;
    const auto before = [] { released = pause && pause(kPauseSoft) == 0; };
    const auto in_child = [] {
      if (released) return;
      lost_threads_ = true;
      if (set_threads) set_threads(1);
    };
    return pthread_atfork(before, nullptr, in_child) == 0;
  }

  static inline bool lost_threads_ = false;
  void (*kernel_)(const Args&, bool);
};

}  // namespace cake

// Takes the type of a binding, which is made from a Program and called with the packed arguments of
// each call. Exports `bind`, which returns one as a function.
#define CAKE_EXPORT_BINDING(...)                                                                \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_bind(void*, const TVMFFIAny* args, int32_t count, \
                                                   TVMFFIAny* result) {                         \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                  \
    using namespace tvm::ffi;                                                                   \
    const __VA_ARGS__ binding(cake::Program({reinterpret_cast<const AnyView*>(args), count}));  \
    *reinterpret_cast<Any*>(result) =                                                           \
        Function::FromPacked([binding](PackedArgs call, Any*) { binding(call); });              \
    TVM_FFI_SAFE_CALL_END();                                                                    \
  }
