// The loop that CPU kernels run their tiles in.
#pragma once

#include <fenv.h>

#include "common/base.h"

namespace cake {

// Rounds to nearest and keeps subnormals for a scope, whatever mode the caller has set.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    fegetenv(&saved_);
    fesetenv(FE_DFL_ENV);
  }
  ~IeeeArithmetic() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

// Fewer elements are quicker on one thread.
constexpr i64 kLeastParallelElements = 1 << 15;

// Calls `body(i)` for each i below `count`, on the OpenMP threads that PyTorch uses.
template <class Body>
void parallel_for(i64 count, bool use_threads, Body body) {
#pragma omp parallel if (use_threads)
  {
    const IeeeArithmetic ieee;
#pragma omp for schedule(static) nowait
    for (i64 i = 0; i < count; ++i) body(i);
  }
}

}  // namespace cake

// Starts the definition of the kernel that a `cake::Binding` calls on the CPU.
#define CAKE_CPU_KERNEL extern "C" __attribute__((visibility("default"))) void cpu_kernel
