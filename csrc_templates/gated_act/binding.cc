// The binding of the six forms:
//   (gated_input, [grad_output,] row_output, col_output, row_scales, col_scales)
// A disabled side's two tensors are None or zero-size.
#include <optional>

#include "common/launcher.h"
#include "common/tensor.h"
#include "gated_act/problem.h"

namespace cake::gated_act {
namespace {

using tvm::ffi::AnyView;
using tvm::ffi::PackedArgs;

constexpr i64 kMaxExtent = (1ll << 31) - (1 << 16);  // leaves room for tiles that overhang

// Checks one call's tensors, in order, and collects the kernel's arguments from them.
class Call {
 public:
  Call(Form form, DLDevice device, PackedArgs values) : device_(device) {
    const int inputs = form.backward ? 2 : 1;
    if (values.size() != inputs + 4) {
      fail("TypeError",
           "expected gated_input, %srow_output, col_output, row_scales and col_scales, got %d "
           "arguments",
           form.backward ? "grad_output, " : "", values.size());
    }
    const Tensor x("gated_input", values[0]);
    x.expect_min_rank(2);
    const i64 rows = x.rows(), cols = x.width() / 2, width = form.parts() * cols;
    args_.gated = input(x);
    if (x.width() % (2 * mxfp8::kBlock)) {
      fail("ValueError", "gated_input must have 2K columns with K a multiple of 32, got %lld",
           x.width());
    }
    if (rows > kMaxExtent || x.width() > kMaxExtent) {
      fail("ValueError", "gated_input must have at most %lld rows and columns, got %lld x %lld",
           kMaxExtent, rows, x.width());
    }
    args_.rows = rows;
    args_.cols = cols;
    if (form.backward) {
      args_.grad = input(Tensor("grad_output", values[1]).expect_shape(x.shape_with_width(cols)));
    }

    const PackedArgs out = values.Slice(inputs);
    if (form.rowwise) {
      const mxfp8::SwizzledScales layout(nullptr, rows, width);
      args_.rowwise = {
          codes(Tensor("row_output", out[0])
                    .expect_shape(x.shape_with_width(width))
                    .expect_contiguous()),
          scales({"row_scales", out[2]}, {layout.padded_rows(), layout.padded_blocks()})};
    } else {
      disabled("row_output", out[0], "when rowwise=False");
      disabled("row_scales", out[2], "when rowwise=False");
    }
    if (form.colwise) {
      const mxfp8::SwizzledScales layout(nullptr, width, rows);
      args_.colwise = {
          codes(Tensor("col_output", out[1]).expect_shape({rows, width}).expect_strides({1, rows})),
          scales({"col_scales", out[3]}, i64(layout.padded_rows()) * layout.padded_blocks())};
    } else {
      disabled("col_output", out[1], "when colwise=False");
      disabled("col_scales", out[3], "when colwise=False");
    }
  }

  const Args& args() const { return args_; }

 private:
  Input input(const Tensor& tensor) {
    memory_.add_input(tensor.expect_device(device_).expect_dtype({kBFloat16}).expect_rows());
    return {tensor.data<u16>(), tensor.row_stride()};
  }

  u8* output(const Tensor& tensor) {
    memory_.add_output(tensor.expect_device(device_));
    return tensor.data<u8>();
  }

  u8* codes(const Tensor& tensor) { return output(tensor.expect_dtype({kE4M3})); }

  u8* scales(const Tensor& tensor, const Dims& shape) {
    return output(tensor.expect_dtype({kE8M0, kUInt8}).expect_shape(shape).expect_contiguous());
  }

  static void disabled(const char* name, AnyView value, const char* reason) {
    if (value != nullptr) Tensor(name, value).expect_empty(reason);
  }

  DLDevice device_;
  OverlapCheck memory_;
  Args args_{};
};

class CudaKernels {
 public:
  CudaKernels(const Program& program, Form form)
      : form_(form),
        tile_(checked_tile(program, form)),
        by_fit_{{program, "gated_act_mxfp8_whole", tile_.block(form)},
                {program, "gated_act_mxfp8_aligned", tile_.block(form)},
                {program, "gated_act_mxfp8_any", tile_.block(form)}} {}

  void launch(const Args& args) const {
    by_fit_[int(tile_.fit(form_, args))].launch(tile_.grid(args), args);
  }

 private:
  static Tile checked_tile(const Program& program, Form form) {
    const Tile tile{program.constant<int>("tile_rows"), program.constant<int>("tile_cols"),
                    program.constant<int>("rows_per_thread"),
                    program.constant<int>("cols_per_thread"), program.constant<int>("band_tiles")};
    if (const char* flaw = tile.flaw(form)) {
      fail("RouteError", "a tile of %d x %d with %d rows a thread is impossible: %s", tile.rows,
           tile.cols, tile.rows_per_thread, flaw);
    }
    return tile;
  }

  Form form_;
  Tile tile_;
  CudaKernel<Args> by_fit_[3];
};

class Binding {
 public:
  explicit Binding(const Program& program)
      : form_{program.constant<bool>("backward"), program.constant<bool>("rowwise"),
              program.constant<bool>("colwise")},
        device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program, form_);
    } else {
      cpu_.emplace(program, "gated_act_mxfp8");
    }
  }

  void operator()(PackedArgs values) const {
    const Args args = Call(form_, device_, values).args();
    if (args.rows == 0 || args.cols == 0) return;
    cuda_ ? cuda_->launch(args) : cpu_->launch(args);
  }

 private:
  Form form_;
  DLDevice device_;
  std::optional<CudaKernels> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace
}  // namespace cake::gated_act

CAKE_EXPORT_BINDING(cake::gated_act::Binding)
