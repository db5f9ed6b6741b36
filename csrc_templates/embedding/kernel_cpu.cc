// The same on the CPU, with the same order of additions. The binding has checked the ids' range.
#include <numeric>
#include <vector>

#include "common/cpu_math.h"
#include "common/cpu_parallel.h"
#include "config.h"
#include "embedding/problem.h"

namespace cake::embedding {
namespace {

constexpr Dtype kDtype = dtype_named(config::dtype);
constexpr u32 kBlockCols = 512;  // are summed at a time
using Element = Bits<kDtype>;

void gather(const Args& args, bool use_threads) {
  parallel_for(args.tokens, use_threads, [&](i64 token) {
    memcpy(args.to.at<u16>(token, 0), args.from.at<u16>(args.id(token), 0),
           args.cols * sizeof(u16));
  });
}

// Row r has the tokens from `starts[r]` to `starts[r + 1]`.
struct SortedTokens {
  std::vector<u32> starts, tokens;

  explicit SortedTokens(const Args& args) : starts(args.rows + 1), tokens(args.tokens) {
    for (u32 token = 0; token < args.tokens; ++token) ++starts[args.id(token)];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (u32 token = args.tokens; token-- > 0;) tokens[--starts[args.id(token)]] = token;
  }
};

// Some columns of one row's tokens.
struct Block {
  const Args& args;
  const u32* tokens;
  u32 count, left, cols;

  // The sum of the node that covers `span` pieces from `piece` on.
  void sum(u32 piece, u32 span, float* sums) const {
    const u32 pieces = pieces_of(count);
    memset(sums, 0, cols * sizeof(float));
    if (span == 1) {
      const u32 end = piece + 1 < pieces ? (piece + 1) * kPieceTokens : count;
      for (u32 rank = piece * kPieceTokens; rank < end; ++rank) {
        const Element* const terms = args.from.at<Element>(tokens[rank], left);
#pragma omp simd
        for (u32 i = 0; i < cols; ++i) sums[i] += widen<kDtype>(terms[i]);
      }
      return;
    }
    for (u32 child = piece; child < min(piece + span, pieces); child += span / kFanIn) {
      float terms[kBlockCols];
      sum(child, span / kFanIn, terms);
#pragma omp simd
      for (u32 i = 0; i < cols; ++i) sums[i] += terms[i];
    }
  }
};

void write_row(const Args& args, u32 row, const u32* tokens, u32 count) {
  Element* const to = args.to.at<Element>(row, 0);
  if (count == 0 || row == args.padding_row) {
    memset(to, 0, args.cols * sizeof(Element));
    return;
  }
  u32 span = 1;
  while (span < pieces_of(count)) span *= kFanIn;
  for (u32 left = 0; left < args.cols; left += kBlockCols) {
    const Block block{args, tokens, count, left, min(kBlockCols, args.cols - left)};
    float sums[kBlockCols];
    block.sum(0, span, sums);
#pragma omp simd
    for (size_t i = 0; i < block.cols; ++i) to[left + i] = narrow<kDtype>(sums[i]);
  }
}

void write_gradient(const Args& args, bool use_threads) {
  const SortedTokens sorted(args);
  parallel_for(args.rows, use_threads, [&](i64 row) {
    const u32 start = sorted.starts[row];
    write_row(args, row, sorted.tokens.data() + start, sorted.starts[row + 1] - start);
  });
}

}  // namespace

CAKE_CPU_KERNEL(const Args& args, bool may_use_threads) {
  const i64 rows = args.tokens + (config::backward ? args.rows : 0);
  const bool use_threads = may_use_threads && rows * args.cols >= kLeastParallelElements;
  if constexpr (config::backward) {
    write_gradient(args, use_threads);
  } else {
    gather(args, use_threads);
  }
}

}  // namespace cake::embedding
