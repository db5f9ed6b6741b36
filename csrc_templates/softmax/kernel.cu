// Softmax and sparsemax. A row is read once, and held by a team of threads or by a cluster.
#include "common/held_rows/register_row.cuh"
#include "common/held_rows/shared_row.cuh"
#include "softmax/formulas.h"

namespace cake::softmax {

constexpr int kThreads = config::row_threads;
constexpr int kResident = max(config::resident_threads / kThreads, 1);

// Where the values would not fit in registers as floats.
constexpr bool kWidensAgain =
    config::chunks_per_thread * Spec::kInputs > 4 || kKind == Kind::kSparse;

static_assert(config::max_cluster == 1 || __CUDA_ARCH__ >= 900, "a cluster needs sm_90 or later");

template <class Row>
CAKE_DEVICE void run(const Args& args) {
  wait_for_previous_kernel();
  Row row(args);
  compute(args, row);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    softmax_registers(const Args args) {
  run<held::RegisterRow<Spec, config::chunks_per_thread, config::cluster_in_registers,
                        config::prefetch_in_registers, kWidensAgain>>(args);
}

extern "C" __global__ void __launch_bounds__(1024, 1) softmax_shared(const Args args) {
  run<held::SharedRow<Spec>>(args);
}

}  // namespace cake::softmax

template __global__ void cake::declare_block<cake::softmax::kThreads, 0>();
