// The binding of every form. Each takes
//   (target, ignore_index, vocab_start, logit_scale, softcap, label_smoothing, z_loss)
// and then
//   stats:   (logits, stats)
//   finish:  (stats, vocabulary, reduction, softmax, totals, loss)
//   grad:    (logits, softmax, totals, upstream, grad)
//   fused:   (logits, totals, upstream, stats, grad)
//   rescale: (gradient, upstream, grad)
// `grad` may be the matrix that it is made from. problem.h says what the float32 arrays hold.
#include <optional>

#include "common/binding/cluster_kernel.h"
#include "common/launcher.h"
#include "common/tensor.h"
#include "cross_entropy/problem.h"

namespace cake::cross_entropy {
namespace {

using tvm::ffi::PackedArgs;

// Checks one call's arguments, in order, and collects the kernel's from them.
class Call {
 public:
  Call(Stage stage, Dtype dtype, DLDevice device, PackedArgs values)
      : dtype_(dlpack_type(dtype)), device_(device), values_(values) {
    const int counts[] = {9, 13, 12, 12, 10};
    if (values.size() != counts[int(stage)]) {
      fail("TypeError", "expected %d arguments, got %d arguments", counts[int(stage)],
           values.size());
    }
    read_settings();
    stage == Stage::kFinish ? read_finish() : read_matrices(stage);
  }

  const Args& args() const { return args_; }

 private:
  void read_settings() {
    const Tensor target = next("target");
    target.expect_device(device_)
        .expect_dtype({kInt64})
        .expect_shape(target.width())
        .expect_at_most(30, 30);
    memory_.add_input(target.expect_contiguous());
    args_.target = target.data<i64>(), args_.rows = target.width();
    for (i64* each : {&args_.ignore_index, &args_.vocab_start})
      *each = values_[taken_++].cast<i64>();
    for (float* each :
         {&args_.logit_scale, &args_.softcap, &args_.label_smoothing, &args_.z_loss}) {
      if (!skipped()) *each = values_[taken_++].cast<double>();
    }
  }

  void read_matrices(Stage stage) {
    const Tensor logits = next("logits");
    args_.cols = logits.expect_at_most(30, 30).width();
    args_.logits = matrix(logits).data<void>(), args_.logits_stride = logits.row_stride();
    memory_.add_input(logits);

    if (stage == Stage::kGrad)
      args_.softmax = array<Softmax>(next("softmax"), {args_.rows, 2}, false);
    if (stage == Stage::kGrad || (stage == Stage::kFused && !skipped())) {
      args_.totals = array<Totals>(next("totals"), 2, false);
    }
    if (stage == Stage::kRescale || (stage != Stage::kStats && !skipped())) {
      const Tensor upstream = next("upstream");
      args_.upstream_stride = upstream.rank() > 0;
      args_.upstream =
          array<float>(upstream, upstream.rank() ? Dims(args_.rows) : upstream.shape(), false);
    }
    if (stage == Stage::kStats || stage == Stage::kFused) {
      const Tensor stats = next("stats");
      args_.shards = stage == Stage::kStats && stats.rows() > args_.rows;
      args_.stats = array<Stats>(stats, {args_.rows + args_.shards, 4}, true);
    }
    if (stage == Stage::kStats) return;
    const Tensor grad = next("grad");
    memory_.add_output(matrix(grad).expect_separate_rows(), grad.is(logits) ? "logits" : "");
    args_.grad = grad.data<void>(), args_.grad_stride = grad.row_stride();
  }

  // With no statistics, softmax and loss are None too.
  void read_finish() {
    const bool has_stats = !skipped();
    if (has_stats) {
      const Tensor stats = next("stats");
      args_.shards = stats.rank() == 3 ? stats.size(0) : 0;
      const Dims rows(args_.rows + (args_.shards > 0), 4);
      args_.stats = array<Stats>(stats, args_.shards ? Dims(args_.shards, rows) : rows, false);
    }
    const i64 vocabulary = values_[taken_++].cast<i64>();
    if (vocabulary < 0 || vocabulary > 1 << 30) {
      fail("ValueError", "vocabulary must be at most 2^30 classes, got %lld", vocabulary);
    }
    args_.cols = vocabulary;
    const auto reduction = values_[taken_++].cast<tvm::ffi::String>();
    args_.reduction = reduction == "none"  ? Reduction::kNone
                      : reduction == "sum" ? Reduction::kSum
                                           : Reduction::kMean;
    if (has_stats || !skipped())
      args_.softmax = array<Softmax>(next("softmax"), {args_.rows, 2}, true);
    args_.totals = array<Totals>(next("totals"), 2, true);
    const Dims of_loss = args_.reduction == Reduction::kNone ? Dims(args_.rows) : Dims(nullptr, 0);
    if (has_stats) args_.loss = array<float>(next("loss"), of_loss, true);
  }

  Tensor next(const char* name) { return {name, values_[taken_++]}; }

  // Passes over the next argument if it is None.
  bool skipped() { return values_[taken_] == nullptr && ++taken_; }

  const Tensor& matrix(const Tensor& tensor) const {
    tensor.expect_device(device_).expect_dtype({dtype_});
    return tensor.expect_shape({args_.rows, args_.cols}).expect_rows();
  }

  template <class T>
  T* array(const Tensor& tensor, const Dims& shape, bool is_output) {
    tensor.expect_device(device_).expect_dtype({kFloat32}).expect_shape(shape).expect_contiguous();
    if (u64(tensor.data<T>()) % alignof(T)) {
      fail("ValueError", "%s must start at a multiple of %zu bytes", tensor.name(), alignof(T));
    }
    is_output ? memory_.add_output(tensor) : memory_.add_input(tensor);
    // Null would mean that it was not given.
    return tensor.empty() ? reinterpret_cast<T*>(alignof(T)) : tensor.data<T>();
  }

  const DLDataType dtype_;
  const DLDevice device_;
  const PackedArgs values_;
  int taken_ = 0;
  OverlapCheck memory_;
  Args args_{};
};

class CudaKernels {
 public:
  CudaKernels(const Program& program, Stage stage, Dtype dtype)
      : stage_(stage),
        threads_(stage == Stage::kFinish ? kFinishThreads : program.constant<int>("threads")),
        batch_(threads_ * program.constant<int>("loads")),
        run_cols_(kRunBytes / bytes_of(dtype)),
        device_(program.device().device_id),
        resident_(device_.multiprocessors() *
                  max(program.constant<int>("resident_threads") / threads_, 1)),
        kept_bytes_(stage != Stage::kFused ? 0
                                           : min(program.constant<int>("kept_kib") << 10,
                                                 device_.max_shared_bytes() - kStaticBytes)),
        cluster_(stage == Stage::kFinish ? program.constant<int>("cluster") : 1),
        kernel_(program, "cross_entropy_kernel", {threads_, kept_bytes_}) {
    if (cluster_ > 1)
      clustered_.emplace(program, "cross_entropy_cluster", BlockShape{threads_, 0}, cluster_);
  }

  void launch(Args args) const {
    if (clustered_ && clustered_->max_active_clusters() > 0) {
      return clustered_->launch({u64(cluster_)}, args);
    }
    const u32 runs = args.cols / run_cols_;
    args.kept_runs = min<u32>(runs, kept_bytes_ / kRunBytes);
    const u64 ctas = stage_ == Stage::kFinish    ? 1
                     : stage_ == Stage::kGrad    ? u64(args.rows) * max(ceil_div(runs, batch_), 1u)
                     : stage_ == Stage::kRescale ? min<u64>(args.rows, resident_)
                                                 : args.rows;
    kernel_.launch({ctas}, {threads_, int(args.kept_runs * kRunBytes)}, args);
  }

 private:
  static constexpr int kStaticBytes = 1024;  // at most

  Stage stage_;
  int threads_, batch_, run_cols_;
  CudaDevice device_;
  int resident_, kept_bytes_, cluster_;
  CudaKernel<Args> kernel_;
  std::optional<ClusterKernel<Args>> clustered_;
};

class Binding {
 public:
  explicit Binding(const Program& program)
      : stage_(stage_named(program.constant<tvm::ffi::String>("stage").c_str())),
        dtype_(dtype_named(program.constant<tvm::ffi::String>("dtype").c_str())),
        device_(program.device()) {
    if (device_.device_type == kDLCUDA) {
      cuda_.emplace(program, stage_, dtype_);
    } else {
      cpu_.emplace(program, "cross_entropy_kernel");
    }
  }

  void operator()(PackedArgs values) const {
    const Args args = Call(stage_, dtype_, device_, values).args();
    if (args.rows == 0 && stage_ != Stage::kFinish) return;
    cuda_ ? cuda_->launch(args) : cpu_->launch(args);
  }

 private:
  Stage stage_;
  Dtype dtype_;
  DLDevice device_;
  std::optional<CudaKernels> cuda_;
  std::optional<CpuKernel<Args>> cpu_;
};

}  // namespace
}  // namespace cake::cross_entropy

CAKE_EXPORT_BINDING(cake::cross_entropy::Binding)
