// The binding of both forms:
//   fwd: (x, weight, bias, groups, channels_last, eps, workspace, out, stats)
//   bwd: (x, weight, stats, grad, groups, channels_last, workspace, x_grad, weight_grad, bias_grad)
// x is contiguous, and is [samples, channels, ...] or, with `channels_last`, [samples, ...,
// channels].
#include "common/binding/binding.h"
#include "group_norm/planner.h"

namespace cake::group_norm {

constexpr i64 kMaxSize = 1 << 30, kStatsWidth = sizeof(Stats) / sizeof(float);

struct Form {
  bool backward;
  Dtype dtype;
};

Form form_of(const Program& program) { return {program.flag("backward"), program.dtype("dtype")}; }

Shape read_shape(const Tensor& x, Call& call) {
  const i64 groups = call.next("groups").as<i64>();
  const bool channels_last = call.next("channels_last").as<bool>();
  const i64 samples = x.expect_min_rank(2).size(0),
            channels = channels_last ? x.width() : x.size(1);
  if (groups < 1 || groups > kMaxSize || channels % groups)
    fail("ValueError", "groups must divide the %lld channels, got %lld", channels, groups);
  const i64 positions = x.empty() ? 0 : x.elements() / samples / channels;
  if (samples > kMaxSize / groups || channels > kMaxSize / 4 || positions > kMaxSize)
    x.refuse_shape("at most 2^28 channels, 2^30 positions and 2^30 groups in all");
  // With one position the layouts are the same, and runs of channels can still be whole.
  return {u32(samples), u32(channels), u32(positions), u32(groups),
          channels_last || positions == 1};
}

void read_workspace(Call& call, const Tensor& workspace, Args& args) {
  const Shape& shape = args.shape;
  const i64 splits = ceil_div(shape.positions, least_part_positions(shape.channels_last));
  const i64 rows = shape.samples * splits;
  args.most_parts = splits * ceil_div(shape.group_channels(), kLeastPartChannels);
  const i64 parts = i64(args.most_parts) * shape.samples * shape.groups;
  const bool has_vectors = args.weight_grad || args.bias_grad;
  const i64 floats = 4 * parts + (has_vectors ? rows * 2 * shape.channels : 0);
  args.part_sums = call.dense_output<float>(workspace, {kFloat32}, floats);
  if (u64(args.part_sums) % kRunBytes)
    fail("ValueError", "workspace must start at a multiple of 16 bytes");
  if (has_vectors) args.channel_sums = args.part_sums + 4 * parts;
}

std::optional<Args> read(const Form& form, Call& call) {
  call.expect_count(form.backward ? 10 : 9);
  const DLDataType dtype = dlpack_type(form.dtype);
  const Tensor x = call.next("x");
  const Argument weight = call.next("weight"), third = call.next(form.backward ? "stats" : "bias");
  Args args{};
  args.x = call.dense_input<void>(x, {dtype}, x.shape());
  if (form.backward) args.grad = call.dense_input<void>(call.next("grad"), {dtype}, x.shape());
  const Shape shape = args.shape = read_shape(x, call);
  if (!form.backward) args.eps = call.next("eps").as<double>();
  const Tensor workspace = call.next("workspace");

  // The first vector decides the dtype of the others.
  std::optional<DLDataType> vector_dtype;
  const auto vector = [&](const Argument& given, bool is_output) -> void* {
    if (!given.given() || (is_output && Tensor(given).empty())) return nullptr;
    if (!vector_dtype) vector_dtype = Tensor(given).expect_dtype({dtype, kFloat32}).dtype();
    args.fp32_vectors = *vector_dtype == kFloat32;
    if (is_output) return call.dense_output<void>(given, {*vector_dtype}, shape.channels);
    return call.dense_input<void>(given, {*vector_dtype}, shape.channels);
  };
  args.weight = vector(weight, false);
  const Dims stats_shape(x.empty() ? 0 : shape.samples, {shape.groups, kStatsWidth});
  if (form.backward) {
    args.stats = call.dense_input<Stats>(third, {kFloat32}, stats_shape);
    args.out = call.dense_output<void>(call.next("x_grad"), {dtype}, x.shape());
    args.weight_grad = vector(call.next("weight_grad"), true);
    args.bias_grad = vector(call.next("bias_grad"), true);
  } else {
    args.bias = vector(third, false);
    args.out = call.dense_output<void>(call.next("out"), {dtype}, x.shape());
    args.stats = call.dense_output<Stats>(call.next("stats"), {kFloat32}, stats_shape);
  }
  read_workspace(call, workspace, args);
  return args;
}

Planner planner_of(const Program& program, const Form& form) {
  const auto bytes = [&](const char* kib) { return u32(program.number(kib)) << 10; };
  return {u32(bytes_of(form.dtype)),
          form.backward ? 2u : 1u,
          u32(program.number("threads")),
          u32(CudaDevice(program).multiprocessors()),
          bytes("tile_kib"),
          bytes("whole_kib"),
          bytes("part_kib")};
}

class CudaLauncher {
 public:
  CudaLauncher(const Program& program, const Form& form)
      : planner_(planner_of(program, form)),
        block_{int(planner_.threads), int(planner_.most_shared_bytes())},
        shared_per_sm_(CudaDevice(program).max_shared_bytes() + kReservedBytes),
        prefetch_percent_(program.number("prefetch_percent")),
        evicted_bytes_(u64(program.number("evict_first_mib")) << 20),
        tiles_{{{program, "group_norm_first_any", block_}, {program, "group_norm_first", block_}},
               {{program, "group_norm_last_any", block_}, {program, "group_norm_last", block_}}},
        clear_(program, "group_norm_clear", {block_.threads, 0}),
        merge_(program, "group_norm_merge", {kWarpSize, 0}),
        vector_grads_(program, "group_norm_vector_grads", PartialSums::kBlock) {}

  void launch(const Args& args) const {
    const u32 rows = args.shape.elements() ? launch_tiles(args) : 0;
    const PartialSums sums = args.vector_grads(rows);
    if (sums.vectors) vector_grads_.launch(sums.grid(), {sums, args.fp32_vectors});
  }

 private:
  // Returns the rows of `channel_sums`.
  u32 launch_tiles(const Args& call) const {
    const Shape& shape = call.shape;
    const u64 addresses = u64(call.x) | u64(call.grad) | u64(call.out);
    const bool is_aligned = addresses % kRunBytes == 0 && planner_.has_runs(shape);
    TileArgs args{call, planner_.plan(shape, is_aligned)};
    const Tiling& tiling = args.tiling;
    const u64 parts = tiling.parts.value, groups = shape.samples * shape.groups;
    const u64 tiles = parts * tiling.slabs.value * shape.samples;
    const BlockShape block{block_.threads, int(planner_.shared_bytes(tiling))};
    const u64 resident = resident_ctas(block);
    const u64 evicted = min(evicted_bytes_ / (planner_.tensors * tiling.tile_bytes), tiles);
    const auto launch = [&](Stage stage) {
      args.stage = stage, args.first_evicted = stage == Stage::kReduce ? tiles : tiles - evicted;
      tiles_[shape.channels_last][is_aligned].launch({tiles}, block, args);
    };

    if (parts == 1) {
      launch(Stage::kWhole);
    } else if (parts <= resident * 7 / 8) {  // the rest can start on the next slab
      args.prefetch_ahead = resident * prefetch_percent_ / 100;
      clear_.launch({ceil_div(groups * parts, block.threads)}, args);
      launch(Stage::kExchange);
    } else {
      launch(Stage::kReduce);
      merge_.launch({groups}, args);
      launch(Stage::kApply);
    }
    return shape.samples * tiling.position_parts;
  }

  u64 resident_ctas(BlockShape block) const {
    const int by_memory = shared_per_sm_ / (block.shared_bytes + kTableBytes + kReservedBytes);
    return planner_.multiprocessors * min(by_memory, kResidentThreads / block.threads);
  }

  static constexpr int kReservedBytes = 1024;  // of shared memory, by the driver for each CTA

  Planner planner_;
  BlockShape block_;
  int shared_per_sm_, prefetch_percent_;
  u64 evicted_bytes_;
  PdlKernel<TileArgs> tiles_[2][2];  // by whether channels are last, and whether runs are aligned
  PdlKernel<TileArgs> clear_, merge_;
  PdlKernel<VectorGrads> vector_grads_;
};

CAKE_EXPORT_BINDING(Binding<form_of, read, CudaLauncher>)

}  // namespace cake::group_norm
