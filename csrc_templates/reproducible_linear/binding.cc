// The binding of both forms: (x, weight, bias, out). The bias may be None.
#include <optional>

#include "common/launcher.h"
#include "common/tensor.h"
#include "reproducible_linear/problem.h"

namespace cake::reproducible_linear {
namespace {

class CudaKernels {
 public:
  explicit CudaKernels(const Program& program)
      : tile_(tile_of(program)),
        aligned_(program, "reproducible_linear_aligned", tile_.block()),
        any_(program, "reproducible_linear_any", tile_.block()) {}

  void launch(const Args& args, int x_bytes) const {
    const u64 bits = u64(args.x) | u64(args.weight) | args.x_stride * x_bytes |
                     (args.weight_stride | args.depth) * 2;
    (bits % 16 ? any_ : aligned_).launch(tile_.grid(args), args);
  }

 private:
  static Tile tile_of(const Program& program) {
    const auto param = [&](const char* name) { return program.constant<int>(name); };
    return {program.constant<bool>("narrow"),
            param("tile_tokens"),
            param("tile_features"),
            param("thread_tokens"),
            param("thread_features"),
            param("slices"),
            param("loads")};
  }

  Tile tile_;
  CudaKernel<Args> aligned_, any_;
};

class Binding {
 public:
  explicit Binding(const Program& program)
      : dtype_(dtype_named(program.constant<tvm::ffi::String>("dtype").c_str())),
        weight_dtype_(dtype_named(program.constant<tvm::ffi::String>("weight_dtype").c_str())),
        device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program);
    } else {
      cpu_.emplace(program, "reproducible_linear");
    }
  }

  void operator()(tvm::ffi::PackedArgs values) const {
    const Args args = checked(values);
    if (args.tokens == 0 || args.features == 0) return;
    cuda_ ? cuda_->launch(args, bytes_of(dtype_)) : cpu_->launch(args);
  }

 private:
  Args checked(tvm::ffi::PackedArgs values) const {
    if (values.size() != 4)
      fail("TypeError", "expected 4 arguments, got %d arguments", values.size());
    const Tensor x("x", values[0]), weight("weight", values[1]), out("out", values[3]);
    x.expect_min_rank(1).expect_at_most(30, 30);
    const i64 features = weight.expect_min_rank(2).expect_at_most(30, 30).rows();
    OverlapCheck memory;
    memory.add_input(x.expect_device(device_).expect_dtype({dlpack_type(dtype_)}).expect_rows());
    weight.expect_device(device_).expect_dtype({dlpack_type(weight_dtype_)});
    memory.add_input(weight.expect_shape({features, x.width()}).expect_rows());
    Args args{u32(x.rows()), u32(features), u32(x.width())};
    args.x = x.data<void>(), args.x_stride = x.row_stride();
    args.weight = weight.data<void>(), args.weight_stride = weight.row_stride();

    if (values[2] != nullptr) {
      const Tensor bias("bias", values[2]);
      bias.expect_device(device_).expect_dtype({kBFloat16, kFloat16, kFloat32});
      memory.add_input(bias.expect_shape(features).expect_contiguous());
      args.bias = bias.data<void>();
      args.bias_dtype = bias.dtype() == kFloat32   ? Dtype::kFp32
                        : bias.dtype() == kFloat16 ? Dtype::kFp16
                                                   : Dtype::kBf16;
    }
    out.expect_device(device_).expect_dtype({kFloat32}).expect_shape(x.shape_with_width(features));
    memory.add_output(out.expect_contiguous());
    args.out = out.data<float>();
    return args;
  }

  Dtype dtype_, weight_dtype_;
  DLDevice device_;
  std::optional<CudaKernels> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace
}  // namespace cake::reproducible_linear

CAKE_EXPORT_BINDING(cake::reproducible_linear::Binding)
