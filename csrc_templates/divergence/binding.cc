// The binding of both forms:
//   fwd: (student, teacher, mask, SETTINGS, divergence, entropy, summary)
//   bwd: (student, teacher, mask, summary, upstream, SETTINGS, grad)
// SETTINGS is beta, temperature, and then each model's logit_scale and softcap. `grad` may be
// `student`.
#include "common/binding/binding.h"
#include "common/binding/cluster_kernel.h"
#include "divergence/problem.h"

namespace cake::divergence {

struct Form {
  bool backward, capped;
  Kind kind;
  Dtype student, teacher;
};

Form form_of(const Program& program) {
  const Dtype student = program.dtype("dtype");
  return {program.flag("backward"), program.flag("capped"),
          kind_named(program.word("kind").c_str()), student,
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
  call.expect_count(12);
  const Tensor student = call.next("student");
  student.expect_min_rank(1).expect_at_most(27, 30);
  const Dims shape = student.shape(), tokens = student.leading_shape();
  const Dims summaries = student.shape_with_width(sizeof(Summary) / sizeof(float));

  Args args{u32(student.rows()), u32(student.width())};
  args.student.logits = rows_of(call.input(student, {dlpack_type(form.student)}, shape));
  args.teacher.logits =
      rows_of(call.input(call.next("teacher"), {dlpack_type(form.teacher)}, shape));
  if (const Argument mask = call.next("mask"); mask.given())
    args.mask = call.dense_input<u8>(mask, {kBool}, tokens);
  if (form.backward) {
    args.summary = call.dense_input<Summary>(call.next("summary"), {kFloat32}, summaries);
    args.upstream = call.dense_input<float>(call.next("upstream"), {kFloat32}, tokens);
  }

  args.mixture = mixture_of(call.next("beta").as<double>());
  const double temperature = call.next("temperature").as<double>();
  read_scales(form, call, temperature, args.student);
  read_scales(form, call, temperature, args.teacher);

  if (form.backward) {
    const Tensor grad = call.next("grad");
    call.output(grad, {student.dtype()}, shape, grad.is(student) ? "student" : "");
    args.grad = rows_of(grad.expect_separate_rows());
  } else {
    args.divergence = call.dense_output<float>(call.next("divergence"), {kFloat32}, tokens);
    args.entropy = call.dense_output<float>(call.next("entropy"), {kFloat32}, tokens);
    args.summary = call.dense_output<Summary>(call.next("summary"), {kFloat32}, summaries);
  }
  if (args.rows == 0) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : backward_(form.backward),
        threads_(program.number("threads")),
        run_cols_(run_cols(form.student, form.teacher)),
        batch_runs_(threads_ * program.number("loads")),
        batch_bytes_(batch_runs_ * run_cols_ * (bytes_of(form.student) + bytes_of(form.teacher))),
        most_kept_(most_kept_bytes(program, form) / batch_bytes_),
        kernel_(program, "divergence_kernel", block(most_kept_)) {
    if (const int size = program.number("cluster"); size > 1)
      clustered_.emplace(program, "divergence_cluster", block(most_kept_), size);
  }

  void launch(Args args) const {
    const u32 runs = args.cols / run_cols_;
    if (backward_)
      return kernel_.launch({u64(args.rows) * max(ceil_div(runs, batch_runs_), 1u)}, args);

    const bool is_clustered = clustered_ && clustered_->max_active_clusters() > 0;
    const u32 ctas = is_clustered ? clustered_->size() : 1;
    args.kept_batches = min<u32>(ceil_div(ceil_div(runs, ctas), batch_runs_), most_kept_);
    const PdlKernel<Args>& kernel = is_clustered ? *clustered_ : kernel_;
    kernel.launch({u64(args.rows) * ctas}, block(args.kept_batches), args);
  }

 private:
  static int most_kept_bytes(const Program& program, const Form& form) {
    constexpr int kStaticBytes = 2048;  // at most
    if (form.backward || !has_second_pass(form.kind)) return 0;
    return min(program.number("kept_kib") << 10,
               CudaDevice(program).max_shared_bytes() - kStaticBytes);
  }

  BlockShape block(int kept_batches) const { return {threads_, kept_batches * batch_bytes_}; }

  bool backward_;
  int threads_, run_cols_, batch_runs_, batch_bytes_, most_kept_;
  PdlKernel<Args> kernel_;
  std::optional<ClusterKernel<Args>> clustered_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::divergence
