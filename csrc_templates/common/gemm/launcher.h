// Launches a kernel that runs `HopperGemm`.
#pragma once

#include "common/gemm/problem.h"
#include "common/launcher.h"
#include "common/projection.h"

namespace cake::gemm {

template <class Args>
class Launcher {
 public:
  Launcher(const Program& program, const char* name, Tiling tiling)
      : tiling_(tiling),
        device_(program),
        clusters_(device_.multiprocessors() / tiling.cluster),
        kernel_(program, name, tiling.block()) {}

  // Fills in `args.operands`. `b` points to as many matrices as its layout has.
  void launch(Args args, Rows a, const Rows* b) const {
    const auto [m, n, k] = args.shape();
    const u64 tiles =
        u64(ceil_div(m, tiling_.cluster * tiling_.tile_m())) * ceil_div(n, tiling_.tile_n());
    if (tiles >> 30) fail("ValueError", "%u tokens by %u features are too many", m, n);

    const CudaDevice::Selected selected(device_);
    const u32 box_rows = tiling_.b_box_rows();
    args.operands.a = map_of(a, m, k, tiling_.tile_m());
    args.operands.b[0] = tiling_.b_layout == BLayout::kKN ? map_of(b[0], k, n, box_rows)
                                                          : map_of(b[0], n, k, box_rows);
    if (tiling_.b_layout == BLayout::kPairNK) args.operands.b[1] = map_of(b[1], n, k, box_rows);
    kernel_.launch({min<u64>(tiles, clusters_) * tiling_.cluster}, args);
  }

 private:
  // In swizzled boxes. What lies outside the matrix reads as zero.
  static TensorMap map_of(Rows matrix, u64 rows, u64 cols, u32 box_rows) {
    constexpr int kUInt16 = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote256 = 3,
                  kFillZeros = 0;
    static const cuda::Function<TensorMap*, int, u32, void*, const u64*, const u64*, const u32*,
                                const u32*, int, int, int, int>
        encode("cuTensorMapEncodeTiled");
    const u64 sizes[] = {cols, rows}, strides[] = {matrix.stride * sizeof(u16)};
    const u32 box[] = {kBoxCols, box_rows}, steps[] = {1, 1};
    TensorMap map;
    encode(&map, kUInt16, 2, matrix.data, sizes, strides, box, steps, kNotInterleaved, kSwizzle128,
           kPromote256, kFillZeros);
    return map;
  }

  Tiling tiling_;
  CudaDevice device_;
  int clusters_;
  PdlKernel<Args> kernel_;
};

}  // namespace cake::gemm
