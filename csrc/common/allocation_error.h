// Reports a failed allocation with torch's own exception.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace triops {

// The stable ABI reduces an allocator's exception to a status code. This repeats the allocation
// through Python and throws what that raises, such as torch.OutOfMemoryError. It returns if the
// allocation succeeds. A negative `device` is the CPU.
void rethrow_allocation_error(const std::vector<int64_t>& sizes, size_t element_size, int device);

}  // namespace triops
