// The binding of both forms. common/projection_call.h lists their arguments.
#include "common/binding/projection_call.h"
#include "common/launcher.h"
#include "gated_gemm/problem.h"

namespace cake::gated_gemm {
namespace {

// Of 16-bit values, in swizzled boxes. What lies outside the matrix reads as zero.
TensorMap map_of(Rows matrix, u64 rows, u64 cols, u32 box_rows) {
  constexpr int kUInt16 = 1, kNotInterleaved = 0, kSwizzle128 = 3, kPromote256 = 3, kFillZeros = 0;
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

class Binding {
 public:
  explicit Binding(const Program& program)
      : tiling_{program.constant<bool>("backward"),       program.constant<bool>("take_turns"),
                program.constant<int>("consumer_tokens"), program.constant<int>("tile_cols"),
                program.constant<int>("stages"),          program.constant<int>("cluster")},
        dtype_(dtype_named(program.constant<tvm::ffi::String>("dtype").c_str())),
        place_(program.device()),
        device_(place_.device_id),
        clusters_(device_.multiprocessors() / tiling_.cluster),
        kernel_(program, "gated_gemm_kernel", tiling_.block()) {}

  void operator()(tvm::ffi::PackedArgs values) const {
    const ProjectionCall call(tiling_.backward ? Product::kGatedBackward : Product::kGated, dtype_,
                              place_, values);
    const Projection& of = call.args();
    if (of.tokens == 0 || of.features == 0) return;
    if (of.depth == 0 || of.features % 8 || !call.has_aligned_results()) {
      fail("ValueError",
           "widths must be positive multiples of 8, and every row start at a multiple of 16 bytes");
    }
    const u64 tiles = u64(ceil_div(of.tokens, tiling_.cluster * tiling_.tokens())) *
                      ceil_div(of.features, tiling_.features());
    if (tiles >> 30)
      fail("ValueError", "%u tokens by %u features are too many", of.tokens, of.features);

    const CudaDevice::Selected selected(device_);
    Args args{map_of(of.x, of.tokens, of.depth, tiling_.tokens()),
              {},
              of,
              {call.gradient(0), call.gradient(1)}};
    if (tiling_.backward) {
      args.weight_map[0] = map_of(of.weight[0], of.depth, of.features, tiling_.weight_box_rows());
    } else {
      for (int i : {0, 1})
        args.weight_map[i] = map_of(of.weight[i], of.features, of.depth, tiling_.weight_box_rows());
    }
    kernel_.launch({min<u64>(tiles, clusters_) * tiling_.cluster}, args);
  }

 private:
  Tiling tiling_;
  Dtype dtype_;
  DLDevice place_;
  CudaDevice device_;
  int clusters_;
  CudaKernel<Args> kernel_;
};

}  // namespace
}  // namespace cake::gated_gemm

CAKE_EXPORT_BINDING(cake::gated_gemm::Binding)
