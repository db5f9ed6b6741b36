// Launches a kernel that runs `HopperGemm`.
#pragma once

#include "common/gemm/problem.h"
#include "common/launcher.h"
#include "common/projection.h"

namespace cake::gemm {

// A stack of matrices, in swizzled boxes. What lies outside reads as zero.
inline TensorMap map_of(Rows matrix, u64 rows, u64 cols, u32 box_rows, u64 layers = 1,
                        u64 layer_stride = 0) {
  constexpr int kUInt16 = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote256 = 3, kFillZeros = 0;
  static const cuda::Function<TensorMap*, int, u32, void*, const u64*, const u64*, const u32*,
                              const u32*, int, int, int, int>
      encode("cuTensorMapEncodeTiled");
  const u64 sizes[] = {cols, rows, layers};
  const u64 strides[] = {matrix.stride * sizeof(u16),
                         (layers > 1 ? layer_stride : matrix.stride) * sizeof(u16)};
  const u32 box[] = {kBoxCols, box_rows, 1}, steps[] = {1, 1, 1};
  TensorMap map;
  encode(&map, kUInt16, 3, matrix.data, sizes, strides, box, steps, kNotInterleaved, kSwizzle128,
         kPromote256, kFillZeros);
  return map;
}

template <class Args>
class Launcher {
 public:
  Launcher(const Program& program, const char* name, Tiling tiling)
      : tiling_(tiling),
        device_(program),
        clusters_(device_.multiprocessors() / tiling.cluster),
        kernel_(program, name, tiling.block()) {}

  const Tiling& tiling() const { return tiling_; }

  // A dense GEMM. `b` points to as many matrices as its layout has.
  void launch(const Args& args, Rows a, const Rows* b) const {
    const Shape shape = args.shape();
    launch(args, tiles(shape), [&](Operands& operands) {
      operands.a = tiling_.transposed_a ? map_of(a, shape.k, shape.m, kBoxCols)
                                        : map_of(a, shape.m, shape.k, tiling_.tile_m());
      map_b(operands, b, shape);
    });
  }

  // A grouped one, whose experts share out the rows. `args` is a `GroupedArgs`.
  void launch_grouped(const Args& args, bool gathers) const {
    const Shape shape = args.shape();
    const u64 strips = args.order.most_strips(tiling_.cluster * tiling_.tile_m());
    launch(args, strips * ceil_div(shape.n, tiling_.tile_n()), [&](Operands& operands) {
      if (!gathers) operands.a = map_of(args.mlp.x, shape.m, shape.k, tiling_.tile_m());
      map_b(operands, args.mlp.weight, shape, args.order.experts, args.expert_stride);
    });
  }

  // `describe` fills in `args.operands`. The kernel may find fewer tiles than `most_tiles`.
  template <class Describe>
  void launch(Args args, u64 most_tiles, Describe describe) const {
    if (most_tiles >> 30)
      fail("ValueError", "%u tokens by %u features are too many", args.shape().m, args.shape().n);
    const CudaDevice::Selected selected(device_);
    describe(args.operands);
    kernel_.launch({min<u64>(most_tiles, clusters_) * tiling_.cluster}, args);
  }

  // Those of a cluster count as one.
  u64 tiles(Shape shape) const {
    const u64 down = ceil_div(shape.m, tiling_.cluster * tiling_.tile_m());
    return down * ceil_div(shape.n, tiling_.tile_n());
  }

  void map_b(Operands& operands, const Rows* b, Shape shape, u64 layers = 1,
             u64 layer_stride = 0) const {
    const bool is_kn = tiling_.transposed_b();
    for (int i = 0; i < (tiling_.has_pair() ? 2 : 1); ++i) {
      operands.b[i] = map_of(b[i], is_kn ? shape.k : shape.n, is_kn ? shape.n : shape.k,
                             tiling_.b_box_rows(), layers, layer_stride);
    }
  }

  void map_out(Operands& operands, Rows out, Shape shape) const {
    if (tiling_.store_boxes == 0) return;
    const CudaDevice::Selected selected(device_);
    operands.out = map_of(out, shape.m, shape.n, kWarpRows);
  }

 private:
  Tiling tiling_;
  CudaDevice device_;
  int clusters_;
  PdlKernel<Args> kernel_;
};

}  // namespace cake::gemm
