// A linear layer in the order of contract.h, with nothing but FP32 FMAs and additions.
#include "reproducible_linear/narrow.cuh"
#include "reproducible_linear/tiled.cuh"

namespace cake::reproducible_linear {

template <Fit kFit>
using Kernel = If<config::narrow, Narrow<kFit>, Tiled<kFit>>;

extern "C" __global__ void __launch_bounds__(kBlock.threads, config::resident_ctas)
    reproducible_linear_aligned(const Args args) {
  wait_for_previous_kernel();
  Kernel<Fit::kAligned>(args).run();
}

extern "C" __global__ void __launch_bounds__(kBlock.threads, 1)
    reproducible_linear_any(const Args args) {
  wait_for_previous_kernel();
  Kernel<Fit::kAny>(args).run();
}

}  // namespace cake::reproducible_linear

template __global__ void cake::declare_block<cake::reproducible_linear::kBlock.threads,
                                             cake::reproducible_linear::kBlock.shared_bytes>();
