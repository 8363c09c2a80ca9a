// Notices a value that leaves its type's range inside a kernel. The processor keeps a flag for it,
// so the kernel's loops pay nothing, and an input that is already infinite does not count.
#pragma once

#include <cfenv>

#include "backends/api/with_type.h"

namespace shardgrad::detail {

/// Whether `kernel()`, or a task that it gives to the pool, raises one of these flags of <cfenv>.
template <class Kernel>
bool raises(int flags, const Kernel& kernel) {
  const int before = std::fetestexcept(flags);
  if (before != 0) std::feclearexcept(before);
  kernel();
  const int raised = std::fetestexcept(flags);
  if ((before & ~raised) != 0) std::feraiseexcept(before & ~raised);  // They are the program's.
  return raised != 0;
}

/// `with_float_type`, and again in double if float overflowed. No output may be an input too.
template <class Kernel>
void with_wide_enough_type(DType dtype, const Kernel& kernel) {
  if (dtype == DType::float64 || raises(FE_OVERFLOW, [&] { kernel(float{}); })) kernel(double{});
}

}  // namespace shardgrad::detail
