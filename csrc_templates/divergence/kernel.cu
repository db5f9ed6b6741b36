// The divergences and their gradient. Both rows are read once, and held by a CTA or by a cluster.
#include "common/held_rows/register_row.cuh"
#include "common/held_rows/shared_row.cuh"
#include "divergence/passes.h"

namespace cake::divergence {

static_assert(config::max_cluster == 1 || __CUDA_ARCH__ >= 900, "a cluster needs sm_90 or later");

extern "C" __global__ void __launch_bounds__(config::shared_threads, 1024 / config::shared_threads)
    divergence_shared(const Args args) {
  wait_for_previous_kernel();
  held::SharedRow<Spec> row(args);
  compute(args, row);
}

// With FP32 rows, the gradient reuses the exponentials of the pass before it.
constexpr bool kWidensAgain = kStudent != Dtype::kFp32 || kTeacher != Dtype::kFp32;

extern "C" __global__ void __launch_bounds__(config::row_threads, 512 / config::row_threads)
    divergence_registers(const Args args) {
  if constexpr (config::in_registers) {
    wait_for_previous_kernel();
    held::RegisterRow<Spec, config::chunks_per_thread, true, true, kWidensAgain> row(args);
    compute(args, row);
  }
}

}  // namespace cake::divergence

template __global__ void cake::declare_block<config::shared_threads, 0>();
