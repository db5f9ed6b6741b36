#include "args.h"
#include "config.h"

extern "C" __global__ void axpy_f32(const axpy::Args args) {
  const cake::i64 first =
      cake::i64(blockIdx.x) * config::threads * config::per_thread + threadIdx.x;
  float results[config::per_thread];
#pragma unroll
  for (int n = 0; n < config::per_thread; ++n) {
    const cake::i64 i = first + n * config::threads;
    if (i < args.size) results[n] = args.alpha * args.x[i] + args.y[i];
  }
#pragma unroll
  for (int n = 0; n < config::per_thread; ++n) {
    const cake::i64 i = first + n * config::threads;
    if (i < args.size) args.out[i] = results[n];
  }
}
