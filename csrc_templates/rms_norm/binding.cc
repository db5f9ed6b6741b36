// The binding of every form.
//   forward:  (x, residual, weight, scale, eps, weight_offset, scale_layout, amax_floor,
//              pow2_scales, out, scales, sum)
//   backward: (x, sum_grad, weight, grad_output, eps, weight_offset, workspace, x_grad,
//              weight_grad)
// One that a form has no use for is None, or zero-size if it is an output. In forward, `out` may be
// x and `sum` may be the residual.
#include "common/binding/binding.h"
#include "common/binding/quantized.h"
#include "rms_norm/problem.h"

namespace cake::rms_norm {

struct Form {
  bool backward, adds;
  Format format;
  Dtype dtype;
  WeightType weight;
};

Form form_of(const Program& program) {
  const Dtype dtype = program.dtype("dtype");
  return {program.flag("backward"), program.flag("adds"),
          format_named(program.word("format").c_str()), dtype,
          weight_named(program.word("weight").c_str(), dtype)};
}

bool is_taken(const Argument& argument, bool taken) {
  if (!taken) argument.expect_none("for this program", "TypeError");
  return taken;
}

void read_forward(const Form& form, Call& call, const Tensor& x, const Argument& residual,
                  Args& args) {
  const Argument scale = call.next("scale");
  if (form.format.scope == Scope::kTensor || (form.format.takes_scale() && scale.given())) {
    if (Tensor(scale).elements() != 1) Tensor(scale).refuse_shape("one element");
    args.given_scale = call.dense_input<float>(scale, {kFloat32}, Tensor(scale).shape());
  }
  args.eps = call.next("eps").as<float>();
  args.weight_offset = call.next("weight_offset").as<float>();
  const Quantization quantization(form.format, call);
  const Argument out = call.next(form.format.quantizes() ? "row_output" : "out");
  const Argument scales = call.next("row_scales");
  if (form.adds) args.sum = call.strided_output(call.next("sum"), residual);
  if (form.format.quantizes()) {
    const Side side = quantization.rowwise(call, out, scales, x, args.rows, args.cols);
    args.out = {side.codes, bytes_of_codes(form.format, args.cols)}, args.scales = side.scales;
    args.layout = quantization.layout, args.rule = quantization.rule;
  } else {
    args.out = call.strided_output(out, x);
  }
}

void read_backward(const Form& form, Call& call, const Tensor& x, Args& args) {
  args.grad = call.strided_input(call.next("grad_output"), x.dtype(), x.shape());
  args.eps = call.next("eps").as<float>();
  args.weight_offset = call.next("weight_offset").as<float>();
  const Argument workspace = call.next("workspace");
  args.out = {call.dense_output<void>(call.next("x_grad"), {x.dtype()}, x.shape()), args.cols};
  if (!form.weight.exists || !workspace.given()) return;

  const i64 partials = max<i64>(Tensor(workspace).expect_min_rank(2).rows(), 1);
  args.partials = min<i64>(partials, 1 << 20);
  args.workspace = call.dense_output<float>(workspace, {kFloat32}, {partials, args.cols});
  args.weight_grad = call.dense_output<void>(call.next("weight_grad"),
                                             {dlpack_type(form.weight.dtype)}, args.cols);
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(form.backward ? 9 : 12);
  const Tensor x = call.next("x");
  x.expect_min_rank(1).expect_at_most(30, kLog2MaxCols);
  Args args{u32(x.rows()), u32(x.width()),
            call.strided_input(x, dlpack_type(form.dtype), x.shape())};
  const Argument added = call.next(form.backward ? "sum_grad" : "residual");
  if (is_taken(added, form.adds)) args.residual = call.strided_input(added, x.dtype(), x.shape());
  if (const Argument weight = call.next("weight"); is_taken(weight, form.weight.exists)) {
    args.weight = call.dense_input<void>(weight, {dlpack_type(form.weight.dtype)}, args.cols);
  }
  form.backward ? read_backward(form, call, x, args) : read_forward(form, call, x, added, args);
  if (args.cols == 0 && !form.format.quantizes()) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        row_ahead_(program.flag("row_ahead")),
        teams_{program.constant<u32>("row_threads"), program.constant<u32>("chunks_per_thread"),
               chunk_cols(form.format, form.adds, form.dtype), form.format.block, form.backward},
        resident_threads_(program.number("resident_threads")),
        multiprocessors_(CudaDevice(program).multiprocessors()),
        aligned_(program, "rms_norm_aligned", teams_.largest_block()),
        nested_(program, "rms_norm_nested", teams_.largest_block()),
        any_(program, "rms_norm_any", teams_.largest_block()),
        weight_grad_(program, "rms_norm_weight_grad", kWeightGradBlock) {}

  void launch(Args args) const {
    const BlockShape block = teams_.block(args.cols);
    u64 ctas = ceil_div(args.rows, block.teams);
    const u64 resident =
        multiprocessors_ * max(resident_threads_ / (block.threads * block.teams), 1);
    args.rows_ahead = row_ahead_ ? resident * block.teams : args.rows;
    if (form_.backward) {
      ctas = args.partials =
          min(ctas, args.workspace ? min<u64>(resident, args.partials) : resident);
    }
    if (ctas > 0 && form_.format.has_byte_scales()) ctas = max(ctas, kLeastPaddingCtas);
    if (ctas > 0) kernel_for(args).launch({ctas}, block, args);
    if (args.workspace) weight_grad_.launch({ceil_div(args.cols, kWarpSize)}, args);
  }

 private:
  // Swizzled scales are padded to 128 rows. A few rows' CTAs would be slow to zero all that.
  static constexpr u64 kLeastPaddingCtas = 32;

  const PdlKernel<Args>& kernel_for(const Args& args) const {
    u64 bits = u64(args.weight) | u64(args.weight_grad) | u64(args.workspace);
    if (form_.format.has_byte_scales()) bits |= u64(args.scales);
    bool is_nested = false;
    for (const StridedRows* rows : {&args.x, &args.residual, &args.grad, &args.out, &args.sum}) {
      bits |= u64(rows->data) | (rows->stride | rows->gap) * bytes_of(form_.dtype);
      is_nested |= rows->gap != 0;
    }
    if (bits % 16 || args.cols % teams_.chunk_cols) return any_;
    return is_nested ? nested_ : aligned_;
  }

  Form form_;
  bool row_ahead_;
  Teams teams_;
  int resident_threads_, multiprocessors_;
  PdlKernel<Args> aligned_, nested_, any_, weight_grad_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::rms_norm
