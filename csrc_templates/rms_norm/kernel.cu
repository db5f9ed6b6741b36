// RMSNorm, with a team of threads for each row.
#include "rms_norm/backward.cuh"
#include "rms_norm/forward.cuh"

namespace cake::rms_norm {

constexpr int kMaxThreads = config::row_threads;
constexpr int kResident = greater(config::resident_threads / kMaxThreads, 1);

template <Fit kFit>
using Kernel = If<config::backward, Backward<kFit>, Forward<kFit>>;

extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident)
    rms_norm_aligned(const Args args) {
  Kernel<Fit::kAligned>(args).run();
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) rms_norm_any(const Args args) {
  Kernel<Fit::kAny>(args).run();
}

constexpr int kFinishers = kWeightGradBlock.threads * kWeightGradBlock.teams;
extern "C" __global__ void __launch_bounds__(kFinishers, 2) rms_norm_weight_grad(const Args args) {
  if constexpr (config::backward && kHasWeight) finish_weight_grad(args);
}

}  // namespace cake::rms_norm

template __global__ void cake::declare_block<cake::rms_norm::kMaxThreads, 0>();
