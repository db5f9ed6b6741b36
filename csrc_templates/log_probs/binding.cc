// The binding of every form. Each takes
//   (target, ignore_index, first_class, logit_scale, softcap, temperature)
// and then
//   stats:  (logits, partials)
//   finish: (partials, classes, merged) or
//           (partials, classes, softmax, log_probs, entropy, predicted, mean_logits,
//            log_sum_sq_probs)
//   grad:   (logits, softmax, log_probs_grad, entropy_grad, grad)
// `grad` may be `logits`. The float32 arrays hold a TokenPartial or a RowSoftmax for each row.
// `classes` is None where a Shard follows each part's rows, as one may follow those of `merged`.
#include "common/binding/binding.h"
#include "log_probs/problem.h"

namespace cake::log_probs {

constexpr i64 kPartialWidth = sizeof(TokenPartial) / sizeof(float);
constexpr i64 kSoftmaxWidth = sizeof(RowSoftmax) / sizeof(float);
constexpr int kMergeArguments = 9;

struct Form {
  Stage stage;
  Dtype dtype;
};

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()), program.dtype("dtype")};
}

// A float32 tensor that holds Ts.
template <class T>
T* array_of(const Tensor& tensor) {
  if (u64(tensor.expect_contiguous().data<T>()) % alignof(T)) {
    fail("ValueError", "%s must start at a multiple of %zu bytes", tensor.name(), alignof(T));
  }
  return tensor.data<T>();
}

u32 class_count(const Argument& argument) {
  const i64 value = argument.as<i64>();
  if (value < 0 || value > 1 << 30) {
    fail("ValueError", "%s must be from 0 to 2^30, got %lld", argument.name, value);
  }
  return value;
}

Tensor read_logits(const Form& form, Call& call, Args& args) {
  const Tensor logits = call.next("logits");
  args.cols = logits.expect_at_most(30, 30).width();
  args.logits = call.strided_input(logits, dlpack_type(form.dtype), {args.rows, args.cols});
  return logits;
}

void read_stats(const Form& form, Call& call, Args& args) {
  call.expect_count(8);
  read_logits(form, call, args);
  const Dims shape(args.rows, kPartialWidth);
  args.partials = array_of<TokenPartial>(call.output(call.next("partials"), {kFloat32}, shape));
}

void read_results(Call& call, Args& args) {
  const auto extra = [&](const char* name, DLDataType dtype) -> void* {
    const Argument given = call.next(name);
    return given.given() ? call.dense_output<void>(given, {dtype}, args.rows) : nullptr;
  };
  const Dims shape(args.rows, kSoftmaxWidth);
  args.softmax = array_of<RowSoftmax>(call.output(call.next("softmax"), {kFloat32}, shape));
  Results& to = args.results;
  to.log_probs = call.dense_output<float>(call.next("log_probs"), {kFloat32}, args.rows);
  to.entropy = static_cast<float*>(extra("entropy", kFloat32));
  to.predicted = static_cast<i64*>(extra("predicted", kInt64));
  to.mean_logits = static_cast<float*>(extra("mean_logits", kFloat32));
  to.log_sum_sq_probs = static_cast<float*>(extra("log_sum_sq_probs", kFloat32));
}

void read_finish(Call& call, Args& args) {
  const bool only_merges = call.count() == kMergeArguments;
  if (!only_merges) call.expect_count(14);
  const Tensor partials = call.next("partials");
  const Argument classes = call.next("classes");
  args.has_shards = !classes.given();
  if (classes.given()) args.cols = class_count(classes);
  args.parts = partials.expect_min_rank(3).expect_at_most(30, 30).size(0);
  const Dims shape(args.parts, {args.rows + args.has_shards, kPartialWidth});
  args.partials = array_of<TokenPartial>(call.input(partials, {kFloat32}, shape));
  if (!only_merges) return read_results(call, args);

  const Tensor merged = call.next("merged");
  const bool has_shard = merged.rows() > args.rows;
  args.merged = array_of<TokenPartial>(
      call.output(merged, {kFloat32}, {args.rows + has_shard, kPartialWidth}));
  if (has_shard) args.own_shard = reinterpret_cast<Shard*>(args.merged + args.rows);
}

void read_grad(const Form& form, Call& call, Args& args) {
  const auto upstream = [&](const char* name) {
    const Argument given = call.next(name);
    return given.given() ? call.dense_input<float>(given, {kFloat32}, args.rows) : nullptr;
  };
  call.expect_count(11);
  const Tensor logits = read_logits(form, call, args);
  const Dims shape(args.rows, kSoftmaxWidth);
  args.softmax = array_of<RowSoftmax>(call.input(call.next("softmax"), {kFloat32}, shape));
  args.log_probs_grad = upstream("log_probs_grad");
  args.entropy_grad = upstream("entropy_grad");
  args.grad = call.strided_output(call.next("grad"), logits);
}

std::optional<Args> read(const Form& form, Call& call) {
  const Tensor target = call.next("target");
  Args args{u32(target.width())};
  args.target = call.dense_input<i64>(target.expect_at_most(30, 30), {kInt64}, args.rows);
  args.ignore_index = call.next("ignore_index").as<i64>();
  args.first_class = class_count(call.next("first_class"));
  const double logit_scale = call.next("logit_scale").as<double>();
  const double softcap = call.next("softcap").value_or(0.0);
  args.transform = LogitTransform::of(logit_scale, softcap, call.next("temperature").as<double>());
  if (form.stage == Stage::kStats) read_stats(form, call, args);
  if (form.stage == Stage::kFinish) read_finish(call, args);
  if (form.stage == Stage::kGrad) read_grad(form, call, args);
  if (args.rows == 0) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        threads_(form.stage == Stage::kFinish ? kFinishThreads : program.number("threads")),
        batch_runs_(threads_ * program.number("loads")),
        kernel_(program, "log_probs_kernel", {threads_, 0}) {}

  void launch(const Args& args) const {
    if (form_.stage == Stage::kFinish) return launch_finish(args);
    u64 ctas = args.rows;
    if (form_.stage == Stage::kGrad) {
      const u32 runs = args.cols / (16 / bytes_of(form_.dtype));
      ctas *= max(ceil_div(runs, batch_runs_), 1u);
    }
    kernel_.launch({ctas}, args);
  }

 private:
  // The threads of a row depend on the parts alone, and so does the order of its sums.
  void launch_finish(const Args& args) const {
    constexpr int kPartsPerThread = 4, kMostPerRow = 32;
    int per_row = 1;
    while (per_row < kMostPerRow && per_row * kPartsPerThread < args.parts) per_row *= 2;
    const int rows = kFinishThreads / per_row;
    kernel_.launch({ceil_div(args.rows, rows)}, {rows, 0, per_row}, args);
  }

  Form form_;
  int threads_, batch_runs_;
  PdlKernel<Args> kernel_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::log_probs
