// The binding of every form. All tensors are contiguous, and `expert_map` and `weights` may be
// None.
//   sort:        (ids, expert_map, workspace, ends, slots, rows)
//   gather:      (x, rows, out)
//   combine:     (x, rows, ends, weights, out)
//   sum_experts: (x, slots, ends, weights, out)
// ids, rows and weights are [tokens, top_k]. x and out have a multiple of 8 columns.
#include "common/binding/binding.h"
#include "moe_rows/problem.h"

namespace cake::moe_rows {

struct Form {
  Stage stage;
  DLDataType dtype;
};

Form form_of(const Program& program) {
  return {stage_named(program.word("stage").c_str()), dlpack_type(program.dtype("dtype"))};
}

class Reader {
 public:
  Reader(const Form& form, Call& call) : form_(form), call_(call) {}

  Args read() {
    call_.expect_count(form_.stage == Stage::kGather ? 3 : form_.stage == Stage::kSort ? 6 : 5);
    if (form_.stage == Stage::kSort) read_sort();
    if (form_.stage == Stage::kGather) read_gather();
    if (form_.stage == Stage::kCombine) read_combine();
    if (form_.stage == Stage::kSumExperts) read_sum_experts();
    return args_;
  }

 private:
  void read_sort() {
    const Tensor ids = call_.next("ids");
    if (const Argument map = call_.next("expert_map"); map.given()) {
      args_.mapped_ids = min<i64>(Tensor(map).elements(), 1 << 30);
      args_.expert_map = call_.dense_input<int>(map, {kInt32}, args_.mapped_ids);
    }
    const Tensor workspace = call_.next("workspace"), ends = call_.next("ends");
    args_.ids = call_.dense_input<void>(ids, {kInt32, kInt64}, slots_like(ids));
    args_.has_wide_ids = ids.dtype() == kInt64;
    args_.ends = call_.dense_output<int>(ends, {kInt32}, experts_like(ends));
    args_.counts = call_.dense_output<u32>(workspace, {kInt32}, {kMaxSortCtas, args_.bins()});
    args_.slots = call_.dense_output<int>(call_.next("slots"), {kInt32}, args_.count);
    args_.rows = call_.dense_output<int>(call_.next("rows"), {kInt32}, ids.shape());
  }

  void read_gather() {
    const Tensor x = call_.next("x"), rows = call_.next("rows");
    args_.rows = call_.dense_input<int>(rows, {kInt32}, slots_like(rows));
    read_matrices(x, args_.tokens, args_.count);
  }

  void read_combine() {
    const Tensor x = call_.next("x"), rows = call_.next("rows"), ends = call_.next("ends");
    args_.rows = call_.dense_input<int>(rows, {kInt32}, slots_like(rows));
    args_.ends = call_.dense_input<int>(ends, {kInt32}, experts_like(ends));
    if (const Argument weights = call_.next("weights"); weights.given())
      args_.weights = call_.dense_input<float>(weights, {kFloat32}, rows.shape());
    read_matrices(x, args_.count, args_.tokens);
  }

  void read_sum_experts() {
    const Tensor x = call_.next("x"), slots = call_.next("slots"), ends = call_.next("ends");
    args_.count = args_.tokens = slots.expect_at_most(30, 30).width();
    if (const Argument weights = call_.next("weights"); weights.given())
      args_.weights = call_.dense_input<float>(weights, {kFloat32}, slots_like(weights));
    args_.slots = call_.dense_input<int>(slots, {kInt32}, args_.count);
    args_.ends = call_.dense_input<int>(ends, {kInt32}, experts_like(ends));
    read_matrices(x, args_.tokens, args_.experts);
  }

  Dims slots_like(const Tensor& tensor) {
    if (tensor.expect_min_rank(2).expect_at_most(30, 30).elements() >> 30)
      tensor.refuse_shape("fewer than 2^30 elements");
    args_.count = tensor.elements(), args_.tokens = tensor.rows(), args_.top_k = tensor.width();
    args_.per_token = FastDivisor::of(max(args_.top_k, 1u));
    return {args_.tokens, args_.top_k};
  }

  Dims experts_like(const Tensor& ends) {
    if (ends.width() < 2 || ends.width() > kMaxExperts + 1)
      ends.refuse_shape("1 to 4096 experts, and one more entry");
    args_.experts = ends.width() - 1;
    return ends.width();
  }

  void read_matrices(const Tensor& x, i64 from_rows, i64 to_rows) {
    args_.cols = x.expect_at_most(30, 22).width();
    args_.from = call_.dense_input<void>(x, {form_.dtype}, {from_rows, args_.cols});
    args_.to = call_.dense_output<void>(call_.next("out"), {form_.dtype}, {to_rows, args_.cols});
    if (args_.cols % kChunkCols || (u64(args_.from) | u64(args_.to)) % 16)
      fail("ValueError", "x and out must have a multiple of 8 columns, and start at 16 bytes");
  }

  const Form& form_;
  Call& call_;
  Args args_{};
};

std::optional<Args> read(const Form& form, Call& call) { return Reader(form, call).read(); }

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : stage_(form.stage),
        block_(stage_ == Stage::kSort         ? BlockShape{1024, kSortSharedBytes}
               : stage_ == Stage::kSumExperts ? BlockShape{kSumChunks, 0, kSumTeams}
                                              : BlockShape{program.number("threads"), 0}),
        count_(program, "moe_rows_count", block_),
        kernel_(program, "moe_rows_kernel", block_) {}

  void launch(const Args& args) const {
    if (stage_ == Stage::kSort) return sort(args);
    const Grid grid{stage_ == Stage::kSumExperts ? args.experts : args.tokens,
                    ceil_div(args.cols / kChunkCols, block_.threads)};
    if (grid.x > 0 && grid.y > 0) kernel_.launch(grid, args);
  }

 private:
  static constexpr int kSortSharedBytes = 96 << 10;
  // Up to this many slots a thread, one CTA is faster than two launches.
  static constexpr u32 kSlotsAlone = 2;

  void sort(const Args& args) const {
    const u32 row_bytes = args.bins() * sizeof(u32);
    const u32 wanted = ceil_div(max(args.count, args.bins()), kWarpSize);
    const u32 warps = min(min(wanted, 32u), kSortSharedBytes / row_bytes - 2);
    const BlockShape block{int(warps * kWarpSize), int((2 + warps) * row_bytes)};
    const u32 steps = ceil_div(args.count, block.threads);
    const Grid grid{steps <= kSlotsAlone ? 1 : min(steps, kMaxSortCtas)};
    if (grid.x > 1) count_.launch(grid, block, args);
    kernel_.launch(grid, block, args);
  }

  Stage stage_;
  BlockShape block_;
  PdlKernel<Args> count_, kernel_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::moe_rows
