// A kernel that runs alone, or as a cluster of a size that is chosen at each launch.
#pragma once

#include <vector>

#include "common/binding/cluster_kernel.h"
#include "common/held_rows/row.h"

namespace cake::held {

template <class Args>
class RowKernel {
 public:
  RowKernel(const Program& program, const char* name, BlockShape block, int max_ctas)
      : alone_(program, name, block) {
    for (int ctas = 2; ctas <= max_ctas; ctas *= 2)
      clusters_.emplace_back(program, name, block, ctas);
  }

  // The smallest cluster with this many CTAs, or else the largest that has room to run.
  int ctas_for(i64 wanted) const {
    size_t log2 = 0;
    while (log2 < clusters_.size() && 1 << log2 < wanted) ++log2;
    while (log2 > 0 && clusters_[log2 - 1].max_active_clusters() == 0) --log2;
    return 1 << log2;
  }

  void launch(int ctas, BlockShape block, Args args) const {
    args.log2_ctas = __builtin_ctz(ctas);
    const PdlKernel<Args>& kernel = ctas > 1 ? clusters_[args.log2_ctas - 1] : alone_;
    kernel.launch({u64(ceil_div(args.rows, block.teams)) * ctas}, block, args);
  }

 private:
  // The kernel has no `__cluster_dims__`. Each loaded copy of it is given a size instead.
  struct SizedCluster : ClusterKernel<Args> {
    SizedCluster(const Program& program, const char* name, BlockShape block, int ctas)
        : ClusterKernel<Args>(program, name, block, ctas) {
      constexpr int kWidth = 11, kHeight = 12, kDepth = 13, kNonPortableSizeAllowed = 14;
      set(kNonPortableSizeAllowed, ctas > 8);
      set(kWidth, ctas);
      set(kHeight, 1);
      set(kDepth, 1);
    }

    void set(int attribute, int value) const {
      cuda::driver().set_kernel_attribute(attribute, value, this->kernel_, this->device_.handle());
    }
  };

  PdlKernel<Args> alone_;
  std::vector<SizedCluster> clusters_;
};

}  // namespace cake::held
