// The binding of every form:
//   fwd:   (student, teacher, mask, SETTINGS, divergence, entropy, summary)
//   bwd:   (student, teacher, mask, summary, upstream, SETTINGS, grad)
//   fused: (student, teacher, mask, upstream, SETTINGS, divergence, entropy, summary, grad)
// SETTINGS is beta, temperature, and then each model's logit_scale and softcap. `grad` may be
// `student`.
#include "common/binding/binding.h"
#include "common/held_rows/launcher.h"
#include "divergence/problem.h"

namespace cake::divergence {

struct Form {
  bool results, gradient, capped;
  Dtype student, teacher;
};

Form form_of(const Program& program) {
  const Dtype student = program.dtype("dtype");
  return {program.flag("results"), program.flag("gradient"), program.flag("capped"), student,
          teacher_dtype_named(program.word("teacher_dtype").c_str(), student)};
}

StridedRows rows_of(const Tensor& tensor) {
  return {tensor.expect_rows().data<void>(), tensor.row_stride()};
}

// The smaller weight is rounded and the other follows from it, so that they add up to 1.
Pair mixture_of(double beta) {
  const float smaller = min(beta, 1 - beta);
  return beta < 0.5 ? Pair{1 - smaller, smaller} : Pair{smaller, 1 - smaller};
}

void read_scales(const Form& form, Call& call, double temperature, Model& model) {
  const double scale = call.next("logit_scale").as<double>();
  const Argument softcap = call.next("softcap");
  if (!form.capped) softcap.expect_none("unless the program is capped");
  model.tanh_scale = softcap.given() ? scale / softcap.as<double>() : 0;
  model.exp2_scale = softcap.value_or(scale) / temperature * kLog2E;
}

std::optional<Args> read(const Form& form, Call& call) {
  constexpr DLDataType kBool{kDLBool, 8, 1};
  call.expect_count(form.results && form.gradient ? 14 : 12);
  const Tensor student = call.next("student");
  student.expect_min_rank(1).expect_at_most(27, 30);
  const Dims shape = student.shape(), tokens = student.leading_shape();
  const Dims summaries = student.shape_with_width(sizeof(Summary) / sizeof(float));

  Args args{};
  args.rows = student.rows(), args.cols = student.width();
  args.out = args.inputs[0] = rows_of(call.input(student, {dlpack_type(form.student)}, shape));
  args.inputs[1] = rows_of(call.input(call.next("teacher"), {dlpack_type(form.teacher)}, shape));
  if (const Argument mask = call.next("mask"); mask.given())
    args.mask = call.dense_input<u8>(mask, {kBool}, tokens);
  if (!form.results)
    args.summary = call.dense_input<Summary>(call.next("summary"), {kFloat32}, summaries);
  if (form.gradient)
    args.upstream = call.dense_input<float>(call.next("upstream"), {kFloat32}, tokens);

  args.mixture = mixture_of(call.next("beta").as<double>());
  const double temperature = call.next("temperature").as<double>();
  read_scales(form, call, temperature, args.student);
  read_scales(form, call, temperature, args.teacher);

  if (form.results) {
    args.divergence = call.dense_output<float>(call.next("divergence"), {kFloat32}, tokens);
    args.entropy = call.dense_output<float>(call.next("entropy"), {kFloat32}, tokens);
    args.summary = call.dense_output<Summary>(call.next("summary"), {kFloat32}, summaries);
  }
  if (form.gradient) {
    const Tensor grad = call.next("grad");
    call.output(grad, {student.dtype()}, shape, grad.is(student) ? "student" : "");
    args.out = rows_of(grad.expect_separate_rows());
  }
  if (args.rows == 0) return {};
  return args;
}

struct CudaLauncher : held::Launcher<Args> {
  CudaLauncher(const Program& program, const Form& form)
      : Launcher(program, {2, {form.student, form.teacher}},
                 {"divergence_shared",
                  program.flag("in_registers") ? "divergence_registers" : nullptr, true}) {}
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::divergence
