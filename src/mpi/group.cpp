#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "farspan/mpi.h"
#include "mpi/backend.h"

namespace farspan::inline v1 {

Group group_from_mpi(MPI_Comm communicator, c10::Device device) {
  return Group(make_mpi_backend(communicator), device);
}

}  // namespace farspan::inline v1
