// The divergences on the CPU.
#include "common/held_rows/cpu_row.h"
#include "divergence/passes.h"

namespace cake::divergence {

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  // With a copy of the arguments, the compiler knows that no store changes them.
  held::CpuRow<Spec>::for_each(args, may_use_threads, [&](auto& row) { compute(Args(args), row); });
}

}  // namespace cake::divergence
