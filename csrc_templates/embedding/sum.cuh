// Sums the sorted tokens' gradients into their rows. Each thread is dealt a segment of the entries,
// and takes the pieces that start in it, so it has about as much to do however the ids are spread.
#pragma once

#include "common/ptx_async.cuh"
#include "embedding/columns.cuh"

namespace cake::embedding {

template <Dtype kDtype, Fit kFit, u32 kLoads>
class SegmentSum {
 public:
  CAKE_DEVICE SegmentSum(const Args& args, u32 thread) : args_(args), columns_(args, thread) {}

  CAKE_DEVICE void run() const {
    if (columns_.is_past_the_end()) return;
    const u32 begin = next_piece(columns_.group * kSegmentTokens);
    const u32 end = next_piece((columns_.group + 1) * kSegmentTokens);
    if (begin == end) return;

    Sums sums{};
    u32 row = entries_[begin].row;
    for (u32 first = begin; first < end; first += kLoads) {
      Chunk chunks[kLoads];
      u32 rows[kLoads];
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        const auto [token, token_row] =
            *reinterpret_cast<const uint2*>(&entries_[min(first + i, end - 1)]);
        rows[i] = token_row;
        chunks[i] = columns_.load(token, first + i < end, ptx::evict_first_if(true));
      }
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        if (rows[i] != row) {
          columns_.store(row, rounded(sums));
          sums = {}, row = rows[i];
        }
        add(sums, chunks[i]);
      }
    }
    if (join_other_pieces(sums, end - 1)) columns_.store(row, rounded(sums));
  }

 private:
  // So only a thread's last piece can belong to a row that has several.
  static_assert(kSegmentTokens <= kPieceTokens);
  static constexpr int kCols = Columns<kDtype, kFit>::kCols;
  using Chunk = Run<kDtype, kCols>;
  using Sums = Run<Dtype::kFp32, kCols>;

  // The first entry from `index` on that starts a piece.
  CAKE_DEVICE u32 next_piece(u32 index) const {
    const Entry entry = entries_[min(index, args_.tokens - 1)];
    const u32 piece = ceil_div(entry.rank, kPieceTokens);
    const u32 rank = piece < pieces_of(entry.count) ? piece * kPieceTokens : entry.count;
    const Summary summary = *args_.workspace.summary;
    const u32 entries = summary.has_bad_id ? 0 : summary.entries;
    return index < entries ? index - entry.rank + rank : entries;
  }

  // Climbs the tree of the row's pieces from the one that holds entry `index`. At each node, the
  // last thread to arrive adds the children in order. Returns whether `sums` is the whole row's.
  CAKE_DEVICE bool join_other_pieces(Sums& sums, u32 index) const {
    const Entry entry = entries_[index];
    const u32 pieces = pieces_of(entry.count), first_slot = (index - entry.rank) / kPieceTokens;
    const u64 first = u64(first_slot) * args_.chunks + columns_.chunk;
    Sums* const partials = static_cast<Sums*>(args_.workspace.partials) + first;
    u32* const arrivals = args_.workspace.arrivals + first;

    u32 piece = min(entry.rank / kPieceTokens, pieces - 1);
    for (u32 step = 1; step < pieces; step *= kFanIn) {
      const u32 parent = piece & -(step * kFanIn);
      const u32 children = min(ceil_div(pieces - parent, step), kFanIn);
      const auto child = [&](u32 i) { return u64(parent + i * step) * args_.chunks; };
      if (children > 1) {
        // A node is counted at its second child, which is second in no other node.
        partials[u64(piece) * args_.chunks] = sums;
        if (ptx::atom_add_acq_rel(&arrivals[child(1)]) != children - 1) return false;
        sums = {};
#pragma unroll 4
        for (u32 i = 0; i < children; ++i) add(sums, Sums(partials[child(i)]));
      }
      piece = parent;
    }
    return true;
  }

  template <class Terms>
  static CAKE_DEVICE void add(Sums& sums, const Terms& terms) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i)
      sums.set_pair(i, fused_multiply_add(terms.pair(i), 1, sums.pair(i)));
  }

  static CAKE_DEVICE Chunk rounded(const Sums& sums) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) chunk.set_pair(i, sums.pair(i));
    return chunk;
  }

  const Args& args_;
  const Columns<kDtype, kFit> columns_;
  const Entry* const entries_ = args_.workspace.entries;
};

}  // namespace cake::embedding
