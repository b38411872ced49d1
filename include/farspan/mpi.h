#pragma once

#include <mpi.h>

#include "farspan/group.h"

namespace farspan::inline v1 {

// Collective. The group has a duplicate of `communicator`. MPI must have been started with
// MPI_THREAD_MULTIPLE. Link farspan::mpi.
Group group_from_mpi(MPI_Comm communicator, c10::Device device = c10::kCPU);

}  // namespace farspan::inline v1
