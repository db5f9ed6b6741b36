// Launches a kernel that has `__cluster_dims__`.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "common/launcher.h"

namespace cake {

template <class Args>
class ClusterKernel : public PdlKernel<Args> {
 public:
  ClusterKernel(const Program& program, const char* name, BlockShape block, int cluster_size)
      : PdlKernel<Args>(program, name, block), cluster_size_(cluster_size) {}

  int size() const { return cluster_size_; }

  // How many clusters can be resident where the current stream runs. A small MIG slice or green
  // context may have room for none. The occupancy is queried once for each context.
  int max_active_clusters() const {
    static const cuda::Function<cuda::Handle, cuda::Handle*> get_context("cuStreamGetCtx");
    static const cuda::Function<cuda::Handle, u64*> get_id("cuCtxGetId");
    const CudaDevice::Selected selected(this->device_);
    Context context;
    get_context(this->device_.current_stream(), &context.first);
    get_id(context.first, &context.second);

    const std::lock_guard lock(known_->mutex);
    const auto found = known_->clusters.find(context);
    if (found != known_->clusters.end()) return found->second;
    return known_->clusters[context] = query(context.first);
  }

 private:
  using Context = std::pair<cuda::Handle, u64>;  // with its id, since handles are reused

  struct Known {
    std::mutex mutex;
    std::map<Context, int> clusters;
  };

  int query(cuda::Handle context) const {
    constexpr cuda::Result kInvalidClusterSize = 912;
    static const cuda::Function<int*, cuda::Handle, const cuda::LaunchConfig*> occupancy(
        "cuOccupancyMaxActiveClusters");
    const cuda::Driver& driver = cuda::driver();
    const BlockShape block = this->block_;
    const cuda::LaunchConfig config{
        {u32(cluster_size_), 1, 1}, {block.threads, block.teams, 1}, block.shared_bytes};

    const RelaxedCapture relaxed;
    cuda::Handle function;
    int clusters = 0;
    driver.push_context(context);
    cuda::Result result = driver.get_function.unchecked(&function, this->kernel_);
    if (!result) result = occupancy.unchecked(&clusters, function, &config);
    driver.pop_context(&context);
    if (result == kInvalidClusterSize) return 0;
    occupancy.check(result);
    return clusters;
  }

  int cluster_size_;
  std::shared_ptr<Known> known_ = std::make_shared<Known>();  // bindings are copied
};

}  // namespace cake
