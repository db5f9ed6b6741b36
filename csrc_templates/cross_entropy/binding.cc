// The binding of every form. Each takes
//   (target, ignore_index, vocab_start, logit_scale, softcap, label_smoothing, z_loss)
// then, if it is weighted, (class_weights, mean_weight), and then
//   stats:   (logits, stats)
//   finish:  (stats, vocabulary, reduction, softmax, totals, loss)
//   grad:    (logits, softmax, totals, upstream, grad)
//   fused:   (logits, totals, upstream, stats, grad)
//   rescale: (gradient, upstream, grad)
// `grad` may be the matrix that it is made from. problem.h says what the float32 arrays hold.
#include "common/binding/binding.h"
#include "common/binding/cluster_kernel.h"
#include "cross_entropy/problem.h"

namespace cake::cross_entropy {

struct Form {
  Stage stage;
  Dtype dtype;
  bool weighted;
};

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()), program.dtype("dtype"),
          program.flag("weighted")};
}

// A float32 tensor that holds Ts. It is never null, which would mean that it was not given.
template <class T>
T* array_of(const Tensor& tensor) {
  if (u64(tensor.expect_contiguous().data<T>()) % alignof(T)) {
    fail("ValueError", "%s must start at a multiple of %zu bytes", tensor.name(), alignof(T));
  }
  return tensor.empty() ? reinterpret_cast<T*>(alignof(T)) : tensor.data<T>();
}

void read_weights(Call& call, Args& args) {
  const Tensor weights = call.next("class_weights");
  args.weighted_classes = weights.expect_at_most(30, 30).width();
  args.class_weights = call.dense_input<float>(weights, {kFloat32}, args.weighted_classes);
  if (const Argument mean = call.next("mean_weight"); args.label_smoothing > 0) {
    args.mean_weight = array_of<float>(call.input(mean, {kFloat32}, Dims(nullptr, 0)));
  }
}

// With no statistics, softmax and loss are None too.
void read_finish(Call& call, Args& args) {
  const Argument stats = call.next("stats");
  if (stats.given()) {
    args.shards = Tensor(stats).rank() == 3 ? Tensor(stats).size(0) : 0;
    const Dims shape = args.shards ? Dims(args.shards, {args.rows + 1, 4}) : Dims(args.rows, 4);
    args.stats = array_of<Stats>(call.input(stats, {kFloat32}, shape));
  }
  const i64 vocabulary = call.next("vocabulary").as<i64>();
  if (vocabulary < 0 || vocabulary > 1 << 30) {
    fail("ValueError", "vocabulary must be at most 2^30 classes, got %lld", vocabulary);
  }
  args.cols = vocabulary;
  args.reduction = look_up<Reduction>(
      "reduction", call.next("reduction").as<tvm::ffi::String>().c_str(),
      {{"none", Reduction::kNone}, {"mean", Reduction::kMean}, {"sum", Reduction::kSum}});
  if (const Argument softmax = call.next("softmax"); stats.given() || softmax.given()) {
    args.softmax = array_of<Softmax>(call.output(softmax, {kFloat32}, {args.rows, 2}));
  }
  args.totals = array_of<Totals>(call.output(call.next("totals"), {kFloat32}, 2));
  const Dims shape = args.reduction == Reduction::kNone ? Dims(args.rows) : Dims(nullptr, 0);
  if (stats.given()) args.loss = array_of<float>(call.output(call.next("loss"), {kFloat32}, shape));
}

void read_matrices(const Form& form, Call& call, Args& args) {
  const Stage stage = form.stage;
  const Tensor logits = call.next("logits");
  args.cols = logits.expect_at_most(30, 30).width();
  call.input(logits, {dlpack_type(form.dtype)}, {args.rows, args.cols}).expect_rows();
  args.logits = logits.data<void>(), args.logits_stride = logits.row_stride();
  if (form.weighted &&
      (args.vocab_start < 0 || args.vocab_start > i64(args.weighted_classes) - args.cols)) {
    fail("ValueError", "class_weights must cover %u classes from %lld on, got %u weights",
         args.cols, args.vocab_start, args.weighted_classes);
  }

  if (stage == Stage::kStats) {
    const Tensor stats = call.next("stats");
    args.shards = stats.rows() > args.rows;
    args.stats = array_of<Stats>(call.output(stats, {kFloat32}, {args.rows + args.shards, 4}));
    return;
  }
  if (stage == Stage::kGrad) {
    args.softmax = array_of<Softmax>(call.input(call.next("softmax"), {kFloat32}, {args.rows, 2}));
    args.totals = array_of<Totals>(call.input(call.next("totals"), {kFloat32}, 2));
  } else if (stage == Stage::kFused) {
    const Argument totals = call.next("totals");
    if (totals.given()) args.totals = array_of<Totals>(call.input(totals, {kFloat32}, 2));
  }
  const Argument upstream = call.next("upstream");
  if (upstream.given() || stage == Stage::kRescale) {
    args.upstream_stride = Tensor(upstream).rank() > 0;
    const Dims shape = args.upstream_stride ? Dims(args.rows) : Dims(nullptr, 0);
    args.upstream = array_of<float>(call.input(upstream, {kFloat32}, shape));
  }
  if (stage == Stage::kFused) {
    args.stats = array_of<Stats>(call.output(call.next("stats"), {kFloat32}, {args.rows, 4}));
  }
  const Tensor grad = call.next("grad");
  call.output(grad, {logits.dtype()}, logits.shape(), grad.is(logits) ? "logits" : "");
  args.grad = grad.expect_separate_rows().data<void>(), args.grad_stride = grad.row_stride();
}

std::optional<Args> read(const Form& form, Call& call) {
  constexpr int kCounts[] = {9, 13, 12, 12, 10};  // in the order of Stage
  call.expect_count(kCounts[int(form.stage)] + (form.weighted ? 2 : 0));
  const Tensor target = call.next("target");
  Args args{u32(target.width())};
  args.target = call.dense_input<i64>(target.expect_at_most(30, 30), {kInt64}, args.rows);
  args.ignore_index = call.next("ignore_index").as<i64>();
  args.vocab_start = call.next("vocab_start").as<i64>();
  args.logit_scale = call.next("logit_scale").value_or(0.0f);
  args.softcap = call.next("softcap").value_or(0.0f);
  args.label_smoothing = call.next("label_smoothing").value_or(0.0f);
  args.z_loss = call.next("z_loss").value_or(0.0f);
  if (form.weighted) read_weights(call, args);
  form.stage == Stage::kFinish ? read_finish(call, args) : read_matrices(form, call, args);
  if (args.rows == 0 && form.stage != Stage::kFinish) return {};
  return args;
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : form_(form),
        threads_(form.stage == Stage::kFinish ? kFinishThreads : program.number("threads")),
        batch_(threads_ * program.number("loads")),
        resident_(CudaDevice(program).multiprocessors() *
                  max(program.number("resident_threads") / threads_, 1)),
        kept_bytes_(form.stage == Stage::kFused ? most_kept_bytes(program) : 0),
        kernel_(program, "cross_entropy_kernel", {threads_, kept_bytes_}) {
    const int size = program.number("cluster");
    if (form.stage == Stage::kFused ? program.flag("wide")
                                    : form.stage == Stage::kFinish && size > 1) {
      clustered_.emplace(program, "cross_entropy_cluster", BlockShape{threads_, kept_bytes_}, size);
    }
  }

  void launch(Args args) const {
    const u32 runs = args.cols / (kRunBytes / bytes_of(form_.dtype));
    if (clustered_ && (clustered_->size() == 1 || clustered_->max_active_clusters() > 0)) {
      const u64 size = clustered_->size();
      if (form_.stage == Stage::kFinish) return clustered_->launch({size}, args);
      const i64 shared_bytes = max(i64(slice_runs(runs, size)) - batch_, i64(0)) * kRunBytes;
      if (shared_bytes <= kept_bytes_)
        return clustered_->launch({args.rows * size}, {threads_, int(shared_bytes)}, args);
    }
    args.kept_runs = min<u32>(runs, kept_bytes_ / kRunBytes);
    u64 ctas = args.rows;
    if (form_.stage == Stage::kFinish) ctas = 1;
    if (form_.stage == Stage::kGrad) ctas *= max(ceil_div(runs, batch_), 1u);
    if (form_.stage == Stage::kRescale) ctas = min<u64>(ctas, resident_);
    kernel_.launch({ctas}, {threads_, int(args.kept_runs * kRunBytes)}, args);
  }

 private:
  static int most_kept_bytes(const Program& program) {
    constexpr int kStaticBytes = 1024;  // at most
    return min(program.number("kept_kib") << 10,
               CudaDevice(program).max_shared_bytes() - kStaticBytes);
  }

  Form form_;
  int threads_, batch_, resident_, kept_bytes_;
  PdlKernel<Args> kernel_;
  std::optional<ClusterKernel<Args>> clustered_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::cross_entropy
