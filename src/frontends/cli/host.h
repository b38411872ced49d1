#pragma once

#include <string>
#include <vector>

#include "comm/backend_factory.h"
#include "comm/launch_env.h"
#include "data/libraries.h"
#include "models/source.h"
#include "train/metrics.h"

namespace farspan {

// What the command line needs from the program that it runs in: Python, or farspan-mpi.
class Host : public BackendFactory {
 public:
  // This process's place in a job that something else has started, if any.
  virtual std::optional<LaunchEnv> launch_env() { return LaunchEnv::from_environment(); }

  // Runs this same command as `ranks` local processes, and returns their exit status. After a
  // failure they are all started again, up to `restarts` times.
  virtual int launch(int ranks, int restarts) = 0;

  // The local folder with those files of a hub model that match `patterns`. The message of its
  // InputError starts with the model's name.
  virtual fs::path fetch_model(const ModelName& model,
                               const std::vector<std::string>& patterns) = 0;

  // Checks this machine, prints what it finds, and returns the exit status.
  virtual int run_doctor() = 0;

  // Those that this host has. They may be used for as long as it lives.
  virtual Libraries libraries() { return {}; }

  virtual ModelLibrary model_library() { return {}; }
  // For a model that sees images. `name` is the value of --model.
  virtual ImageLoader open_images(const std::string& /*name*/, const Assets& /*model*/) {
    return {};
  }

  // TensorBoard events that replace those from `first_step` on; nothing if it is not installed.
  virtual MetricsSink open_tensorboard(const fs::path& /*folder*/, int64_t /*first_step*/) {
    return {};
  }
};

// The whole command line, without the program's name. Returns the exit status. A rank of a job
// that fails ends the process instead, since its other threads may be blocked in transfers.
int run_command(const std::vector<std::string>& arguments, Host& host);

}  // namespace farspan
