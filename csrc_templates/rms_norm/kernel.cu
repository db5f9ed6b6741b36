// RMSNorm, with a team of threads for each row.
#include "rms_norm/backward.cuh"
#include "rms_norm/forward.cuh"

namespace cake::rms_norm {

constexpr int kMaxThreads = config::row_threads;
constexpr int kResident = max(config::resident_threads / kMaxThreads, 1);

template <Fit kFit, bool kNested>
using Kernel = If<config::backward, Backward<kFit, kNested>, Forward<kFit, kNested>>;

extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident)
    rms_norm_aligned(const Args args) {
  wait_for_previous_kernel();
  Kernel<Fit::kAligned, false>(args).run();
}

// A kernel of its own, so that evenly spaced rows pay nothing for the second stride.
extern "C" __global__ void __launch_bounds__(kMaxThreads, kResident)
    rms_norm_nested(const Args args) {
  wait_for_previous_kernel();
  Kernel<Fit::kAligned, true>(args).run();
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1) rms_norm_any(const Args args) {
  wait_for_previous_kernel();
  Kernel<Fit::kAny, true>(args).run();
}

constexpr int kFinishers = kWeightGradBlock.threads * kWeightGradBlock.teams;
extern "C" __global__ void __launch_bounds__(kFinishers, 2) rms_norm_weight_grad(const Args args) {
  if constexpr (config::backward && kHasWeight) {
    wait_for_previous_kernel();
    finish_weight_grad(args);
  }
}

}  // namespace cake::rms_norm

template __global__ void cake::declare_block<cake::rms_norm::kMaxThreads, 0>();
