#pragma once

#include "comm/collectives.h"

// Unquantized arguments with equal parts use NCCL's own collectives, which know the topology best.
// For any other argument these functions do nothing and return false.
namespace farspan {

bool try_all_gather_on_nccl(const Group& group, const CollectiveArg& arg);
bool try_reduce_scatter_on_nccl(const Group& group, const CollectiveArg& arg, AccumulateMode mode);
bool try_all_reduce_on_nccl(const Group& group, const AllReduceArg& arg);

}  // namespace farspan
