#pragma once

#include "comm/collectives.h"

// NCCL knows its own routes best, so exact parcels of equal parts go through its collectives.
// Each of these returns the parcels that it has left for Group::exchange().
namespace farspan {

std::vector<Parcel> gather_on_nccl(const Group& group, const std::vector<Parcel>& parcels);
std::vector<Parcel> sum_on_nccl(const Group& group, const std::vector<Parcel>& parcels,
                                Arrival arrival);

}  // namespace farspan
