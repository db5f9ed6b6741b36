// A whole binding from a family's three parts, for the CPU or for CUDA:
//   Form form_of(const Program&)                  the constants that a call's checks need
//   std::optional<Args> read(const Form&, Call&)  checks a call; nothing if it has no work
//   CudaLauncher(const Program&, const Form&)     its `launch(args)` picks a kernel and a grid
// The CPU's kernel is the one that CAKE_CPU_KERNEL defines.
#pragma once

#include "common/binding/call.h"
#include "common/launcher.h"

namespace cake {

template <auto form_of, auto read, class CudaLauncher>
class Binding {
 public:
  explicit Binding(const Program& program) : form_(form_of(program)), device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program, form_);
    } else {
      cpu_.emplace(program, "cpu_kernel");
    }
  }

  void operator()(tvm::ffi::PackedArgs values) const {
    Call call(device_, values);
    const std::optional<Args> args = read(form_, call);
    if (!args) return;
    cuda_ ? cuda_->launch(*args) : cpu_->launch(*args);
  }

 private:
  using Form = std::invoke_result_t<decltype(form_of), Program>;
  using Args = typename std::invoke_result_t<decltype(read), Form, Call&>::value_type;

  Form form_;
  DLDevice device_;
  std::optional<CudaLauncher> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace cake
