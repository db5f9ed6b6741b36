// The loop that CPU kernels run their tiles in.
#pragma once

#include <fenv.h>
#include <stdlib.h>
#include <string.h>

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

// A build for AVX2 also holds each loop's body compiled for AVX-512, so that it still runs on both.
#ifdef __AVX2__
inline bool uses_avx512() {
  static const bool uses = [] {
    const char* const limit = getenv("ATEN_CPU_CAPABILITY");  // PyTorch's
    return (!limit || strcmp(limit, "avx512") == 0) && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }();
  return uses;
}

template <class Body>
__attribute__((target("avx512bw,avx512dq,avx512vl"), flatten)) void call_with_avx512(Body& body,
                                                                                     i64 i) {
  body(i);
}
#endif

template <class Body>
void call_with_widest_vectors(Body& body, i64 i) {
#ifdef __AVX2__
  if (uses_avx512()) return call_with_avx512(body, i);
#endif
  body(i);
}

// Calls `body(i)` for each i below `count`, on the OpenMP threads that PyTorch uses.
template <class Body>
void parallel_for(i64 count, bool use_threads, Body body) {
#pragma omp parallel if (use_threads)
  {
    const IeeeArithmetic ieee;
#pragma omp for schedule(static) nowait
    for (i64 i = 0; i < count; ++i) call_with_widest_vectors(body, i);
  }
}

}  // namespace cake

// Starts the definition of the kernel that a `cake::Binding` calls on the CPU.
#define CAKE_CPU_KERNEL extern "C" __attribute__((visibility("default"))) void cpu_kernel
