// The binding of every form:
//   forward:  (x, scale, causal, out)
//   backward: (y, y_grad, scale, causal, x_grad)
// Sparsemax's scale is 1.
#include <limits>

#include "common/binding/binding.h"
#include "common/held_rows/launcher.h"
#include "softmax/problem.h"

namespace cake::softmax {

struct Form {
  Kind kind;
  Dtype dtype;
  int inputs;
};

Form form_of(const Program& program) {
  return {kind_named(program.word("kind").c_str()), program.dtype("dtype"),
          1 + program.flag("backward")};
}

std::optional<Args> read(const Form& form, Call& call) {
  const bool backward = form.inputs == 2;
  call.expect_count(form.inputs + 3);
  const Tensor x = call.next(backward ? "y" : "x");
  x.expect_min_rank(1).expect_at_most(30, 30);
  const DLDataType dtype = dlpack_type(form.dtype);

  Args args{};
  args.rows = x.rows(), args.cols = x.width();
  for (int i = 0; i < form.inputs; ++i) {
    const Tensor input = call.input(i == 0 ? x : call.next("y_grad"), {dtype}, x.shape());
    args.inputs[i] = {input.expect_rows().data<void>(), input.row_stride()};
  }

  args.scale = call.next("scale").as<double>();
  if (form.kind == Kind::kSparse && args.scale != 1)
    fail("ValueError", "scale must be 1 for sparsemax, got %g", args.scale);
  args.sign = args.scale < 0 ? -1 : 1;
  args.magnitude = args.scale == 0 ? std::numeric_limits<float>::denorm_min() : fabsf(args.scale);

  const bool causal = call.next("causal").as<bool>();
  const i64 queries = causal ? x.expect_min_rank(2).size(x.rank() - 2) : 1;
  if (causal && queries > x.width()) x.refuse_shape("no more queries than keys");

  const Tensor out = call.next(backward ? "x_grad" : "out");
  args.out = {call.dense_output<u8>(out, {dtype}, x.shape()), x.width()};
  if (x.empty()) return {};
  args.queries = queries;
  args.per_matrix = FastDivisor::of(queries);
  return args;
}

struct CudaLauncher : held::Launcher<Args> {
  CudaLauncher(const Program& program, const Form& form)
      : Launcher(program, {form.inputs, {form.dtype, form.dtype}},
                 {"softmax_shared", "softmax_registers", program.flag("cluster_in_registers")}) {}
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::softmax
