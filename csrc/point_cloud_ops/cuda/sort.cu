// The one instance of CUB's radix sort that the point cloud operators share.
#include <cub/device/device_radix_sort.cuh>

#include "point_cloud_ops/cuda/device.cuh"

namespace triops::point_cloud {

SortedEntries sort_pairs(SortedEntries unsorted, int count, int key_bits, Context& context) {
  auto* keys = context.allocate<uint64_t>(count);
  auto* entries = context.allocate<int32_t>(count);
  size_t workspace_bytes = 0;
  const auto call_sort = [&](void* workspace) {
    check_cuda_status(cub::DeviceRadixSort::SortPairs(
        workspace, workspace_bytes, unsorted.keys, keys, unsorted.entries, entries, count, 0,
        key_bits, static_cast<cudaStream_t>(context.stream)));
  };
  call_sort(nullptr);  // Computes the workspace's size.
  call_sort(context.allocate_bytes(static_cast<int64_t>(workspace_bytes)));
  return {keys, entries};
}

}  // namespace triops::point_cloud
