#include "args.h"
#include "common/cpu_parallel.h"
#include "config.h"

extern "C" __attribute__((visibility("default"))) void axpy_f32(const axpy::Args& args,
                                                                bool may_use_threads) {
  cake::parallel_for(cake::ceil_div(args.size, config::chunk), may_use_threads,
                     [&](cake::i64 chunk) {
                       const cake::i64 end = cake::lesser(args.size, (chunk + 1) * config::chunk);
                       for (cake::i64 i = chunk * config::chunk; i < end; ++i) {
                         args.out[i] = args.alpha * args.x[i] + args.y[i];
                       }
                     });
}
