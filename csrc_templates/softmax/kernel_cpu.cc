// Softmax and sparsemax on the CPU.
#include "common/held_rows/cpu_row.h"
#include "softmax/formulas.h"

namespace cake::softmax {

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  held::CpuRow<Spec>::for_each(args, may_use_threads, [&](auto& row) { compute(args, row); });
}

}  // namespace cake::softmax
