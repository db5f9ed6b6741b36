// The binding of every form.
//   forward:  (x, residual, weight, scale, eps, weight_offset, scale_layout, amax_floor,
//   pow2_scales,
//              out, scales, sum)
//   backward: (x, sum_grad, weight, grad_output, eps, weight_offset, workspace, x_grad,
//   weight_grad)
// One that a form has no use for is None, or zero-size if it is an output. In forward, `out` may be
// x and `sum` may be the residual.
#include <optional>

#include "common/binding/quantized.h"
#include "common/launcher.h"
#include "common/tensor.h"
#include "rms_norm/problem.h"

namespace cake::rms_norm {
namespace {

using tvm::ffi::PackedArgs;

struct Form {
  bool backward, adds, has_weight;
  Format format;
  Dtype dtype, weight_dtype;

  u32 chunk_cols() const { return rms_norm::chunk_cols(format, adds, dtype); }
};

// Checks one call's arguments, in order, and collects the kernel's from them.
class Call {
 public:
  Call(Form form, DLDevice device, PackedArgs values)
      : form_(form), device_(device), values_(counted(form, values)), x_("x", values[0]) {
    x_.expect_min_rank(1).expect_at_most(30, kLog2MaxCols);
    args_.rows = x_.rows(), args_.cols = x_.width();
    args_.x = input(x_);
    const char* const added = form.backward ? "sum_grad" : "residual";
    if (is_taken(added, values[1], form.adds)) args_.residual = input({added, values[1]});
    if (is_taken("weight", values[2], form.has_weight))
      args_.weight = vector({"weight", values[2]}, false);
    args_.eps = values[4].cast<double>(), args_.weight_offset = values[5].cast<double>();
    form.backward ? read_backward() : read_forward();
  }

  const Args& args() const { return args_; }
  bool is_nested() const { return is_nested_; }
  Fit fit() const {
    return address_bits_ % 16 == 0 && args_.cols % form_.chunk_cols() == 0 ? Fit::kAligned
                                                                           : Fit::kAny;
  }

 private:
  static PackedArgs counted(Form form, PackedArgs values) {
    const int count = form.backward ? 9 : 12;
    if (values.size() != count) {
      fail("TypeError", "expected %d arguments, got %d arguments", count, values.size());
    }
    return values;
  }

  static bool is_taken(const char* name, tvm::ffi::AnyView value, bool taken) {
    if (!taken && value != nullptr) fail("TypeError", "%s must be None for this program", name);
    return taken;
  }

  void read_forward() {
    if (form_.adds) args_.sum = output({"sum", values_[11]}, {"residual", values_[1]});
    if (!form_.format.quantizes()) {
      args_.out = output({"out", values_[9]}, x_);
      return;
    }
    if (form_.format.scope == Scope::kTensor) {
      const Tensor scale("scale", values_[3]);
      if (scale.expect_device(device_).expect_dtype({kFloat32}).elements() != 1)
        scale.refuse_shape("one element");
      memory_.add_input(scale);
      args_.given_scale = scale.data<float>();
    }
    const ScaleChecks checks(form_.format, values_[6], values_[7], values_[8],
                             ScaleChecks::kUnstacked);
    const Tensor codes("row_output", values_[9]), scales("row_scales", values_[10]);
    codes.expect_dtype({kE4M3}).expect_shape(x_.shape()).expect_contiguous();
    checks.checked(scales, ScaleCount::of(form_.format, args_.rows, args_.cols), false);
    for (const Tensor& each : {codes, scales}) memory_.add_output(each.expect_device(device_));
    args_.out = {codes.data<u8>(), args_.cols};
    args_.scales = scales.data<u8>(), args_.layout = checks.layout(), args_.rule = checks.rule();
    address_bits_ |=
        u64(args_.out.data) | (form_.format.scale == ScaleType::kE8M0 ? u64(args_.scales) : 0);
  }

  void read_backward() {
    args_.grad = input({"grad_output", values_[3]});
    const Tensor x_grad("x_grad", values_[7]);
    args_.out = rows(x_grad.expect_contiguous());
    memory_.add_output(x_grad);
    if (!form_.has_weight || values_[6] == nullptr) return;

    const Tensor workspace("workspace", values_[6]);
    const i64 partials = max<i64>(workspace.expect_min_rank(2).rows(), 1);
    workspace.expect_device(device_).expect_dtype({kFloat32}).expect_shape({partials, args_.cols});
    memory_.add_output(workspace.expect_contiguous());
    args_.workspace = workspace.data<float>(), args_.partials = min<i64>(partials, 1 << 20);
    args_.weight_grad = vector({"weight_grad", values_[8]}, true);
    address_bits_ |= u64(args_.workspace);
  }

  Rows rows(const Tensor& tensor) {
    tensor.expect_device(device_).expect_dtype({dlpack_type(form_.dtype)}).expect_shape(x_.shape());
    const auto [inner_rows, stride, outer_rows, outer_stride] = tensor.expect_nested_rows();
    address_bits_ |= u64(tensor.data<u8>()) | (stride | outer_stride) * bytes_of(form_.dtype);
    if (outer_rows == 1) return {tensor.data<u8>(), stride};
    is_nested_ = true;
    return {tensor.data<u8>(), stride, outer_stride - inner_rows * stride,
            FastDivisor::of(inner_rows)};
  }

  Rows input(const Tensor& tensor) {
    const Rows result = rows(tensor);
    memory_.add_input(tensor);
    return result;
  }

  Rows output(const Tensor& tensor, const Tensor& may_replace) {
    const Rows result = rows(tensor);
    memory_.add_output(tensor.expect_separate_nested_rows(),
                       tensor.is(may_replace) ? may_replace.name() : "");
    return result;
  }

  void* vector(const Tensor& tensor, bool is_output) {
    tensor.expect_device(device_).expect_dtype({dlpack_type(form_.weight_dtype)});
    tensor.expect_shape(args_.cols).expect_contiguous();
    is_output ? memory_.add_output(tensor) : memory_.add_input(tensor);
    address_bits_ |= u64(tensor.data<u8>());
    return tensor.data<u8>();
  }

  const Form form_;
  const DLDevice device_;
  const PackedArgs values_;
  const Tensor x_;
  OverlapCheck memory_;
  u64 address_bits_ = 0;
  bool is_nested_ = false;
  Args args_{};
};

class CudaKernels {
 public:
  CudaKernels(const Program& program, Form form)
      : row_ahead_(program.constant<bool>("row_ahead")),
        teams_{program.constant<u32>("row_threads"), program.constant<u32>("chunks_per_thread"),
               form.chunk_cols(), u32(form.format.block), form.backward},
        resident_threads_(program.constant<int>("resident_threads")),
        multiprocessors_(CudaDevice(program.device().device_id).multiprocessors()),
        aligned_(program, "rms_norm_aligned", teams_.largest_block()),
        nested_(program, "rms_norm_nested", teams_.largest_block()),
        any_(program, "rms_norm_any", teams_.largest_block()),
        weight_grad_(program, "rms_norm_weight_grad", kWeightGradBlock) {}

  void launch(const Call& call) const {
    Args args = call.args();
    const BlockShape block = teams_.block(args.cols);
    u64 ctas = ceil_div(args.rows, block.teams);
    const u64 resident =
        multiprocessors_ * max(resident_threads_ / (block.threads * block.teams), 1);
    args.rows_ahead = row_ahead_ ? resident * block.teams : args.rows;
    if (teams_.backward) {
      ctas = args.partials =
          min(ctas, args.workspace ? min<u64>(resident, args.partials) : resident);
    }
    const auto& kernel = call.fit() == Fit::kAny ? any_ : call.is_nested() ? nested_ : aligned_;
    if (ctas > 0) kernel.launch({ctas}, block, args);
    if (args.workspace) weight_grad_.launch({ceil_div(args.cols, kWarpSize)}, args);
  }

 private:
  bool row_ahead_;
  Teams teams_;
  int resident_threads_, multiprocessors_;
  CudaKernel<Args> aligned_, nested_, any_, weight_grad_;
};

class Binding {
 public:
  explicit Binding(const Program& program) : form_(form_of(program)), device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program, form_);
    } else {
      cpu_.emplace(program, "rms_norm");
    }
  }

  void operator()(PackedArgs values) const {
    const Call call(form_, device_, values);
    if (call.args().cols == 0 && !form_.format.quantizes()) return;
    cuda_ ? cuda_->launch(call) : cpu_->launch(call.args());
  }

 private:
  static Form form_of(const Program& program) {
    const auto name = [&](const char* of) { return program.constant<tvm::ffi::String>(of); };
    const Dtype dtype = dtype_named(name("dtype").c_str());
    return {program.constant<bool>("backward"),
            program.constant<bool>("adds"),
            name("weight") != "none",
            format_named(name("format").c_str()),
            dtype,
            name("weight") == "fp32" ? Dtype::kFp32 : dtype};
  }

  Form form_;
  DLDevice device_;
  std::optional<CudaKernels> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace
}  // namespace cake::rms_norm

CAKE_EXPORT_BINDING(cake::rms_norm::Binding)
