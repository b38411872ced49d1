// farspan-mpi: the command line with MPI as its host, and no Python.

#include <dlfcn.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "comm/mpi/backend.h"
#include "frontends/cli/host.h"
#include "net/endpoint.h"
#include "net/listener.h"

namespace farspan {
namespace {

using Name = std::array<char, 256>;

// Where the other ranks reach the first, for the watchdog: MASTER_ADDR, else its host's name.
std::string first_ranks_host(int ranks) {
  Name own{};
  ::gethostname(own.data(), own.size() - 1);
  std::vector<Name> names(ranks);
  MPI_Allgather(own.data(), sizeof(Name), MPI_CHAR, names.data(), sizeof(Name), MPI_CHAR,
                MPI_COMM_WORLD);
  if (std::string given = environment_variable("MASTER_ADDR"); !given.empty()) return given;
  return std::ranges::count(names, names[0]) == ranks ? "127.0.0.1" : names[0].data();
}

class MpiHost final : public Host {
 public:
  std::optional<LaunchEnv> launch_env() override {
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    started_ = true;
    LaunchEnv launch_env;
    MPI_Comm_rank(MPI_COMM_WORLD, &launch_env.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &launch_env.ranks);
    if (launch_env.ranks == 1) return std::nullopt;
    launch_env.launcher = ::getppid();
    launch_env.master.host = first_ranks_host(launch_env.ranks);
    if (launch_env.rank == 0) {
      launch_env.listener = listen_on(launch_env.master);
      launch_env.master.port = local_end(*launch_env.listener).value_or(Endpoint()).port;
    }
    MPI_Bcast(&launch_env.master.port, 1, MPI_UINT16_T, 0, MPI_COMM_WORLD);
    return launch_env;
  }

  int launch(int ranks, int /*restarts*/) override {
    throw InputError(
        "farspan-mpi starts no ranks; instead of --nproc or --restarts, run it under "
        "mpiexec -n {} or srun",
        ranks);
  }

  int run_doctor() override {
    throw InputError("farspan-mpi has no doctor, which needs Python; run farspan doctor");
  }

  c10::intrusive_ptr<c10d::Backend> make_backend(const BackendOptions& options) override {
    return make_mpi_backend(MPI_COMM_WORLD, options.world_ranks);
  }

  fs::path fetch_model(const ModelName& model,
                       const std::vector<std::string>& /*patterns*/) override {
    throw InputError(
        "{} is not a folder, and farspan-mpi fetches nothing from the hub; "
        "download the model, and give its folder",
        model.name);
  }

  // After a failure the other ranks may never come to MPI_Finalize, which waits for all.
  void leave(int status) const {
    if (started_ && (status == 0 || status > 128)) MPI_Finalize();
  }

 private:
  bool started_ = false;
};

}  // namespace
}  // namespace farspan

int main(int count, char** words) {
  // So that an error before the ranks meet is printed once on each host.
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* value = std::getenv(name)) ::setenv("LOCAL_RANK", value, /*overwrite=*/0);
  }
  // libtorch finds GPUs only once this is loaded, which is slow, and it may not exist.
  if (::access("/dev/nvidiactl", F_OK) == 0) ::dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL);
  farspan::MpiHost host;
  const int status = farspan::run_command({words + 1, words + count}, host);
  host.leave(status);
  return status;
}
