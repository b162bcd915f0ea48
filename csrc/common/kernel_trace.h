// Records which kernels run, so that a test can assert it.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace triops {

class KernelTrace {
 public:
  // Returns `kernel`, an enumerator for which get_name() is defined.
  template <typename Kernel>
  Kernel record(Kernel kernel) {
    if (is_active_.load(std::memory_order_relaxed)) {
      const std::scoped_lock lock(mutex_);
      names_.emplace_back(get_name(kernel));
    }
    return kernel;
  }

  void start() { is_active_ = true; }

  // Returns the names of the kernels that were selected since start(), in order.
  std::vector<std::string> stop() {
    is_active_ = false;
    const std::scoped_lock lock(mutex_);
    return std::exchange(names_, {});
  }

 private:
  std::atomic<bool> is_active_ = false;
  std::mutex mutex_;
  std::vector<std::string> names_;
};

inline KernelTrace kernel_trace;

}  // namespace triops
