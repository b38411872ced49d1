#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>
#include <vector>

#include "data/libraries.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace farspan {

// What the command line cannot do alone.
class Host {
 public:
  virtual ~Host() = default;

  // Runs this same command as `ranks` local processes, and returns their exit status. After a
  // failure they are all started again, up to `restarts` times.
  virtual int launch(int ranks, int restarts) = 0;

  // Connects `size` ranks that meet in `store`, through this host's IP `address`.
  virtual c10::intrusive_ptr<c10d::Backend> make_backend(
      const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const std::string& address,
      std::chrono::seconds timeout) = 0;

  // The local folder with those files of a hub model that match `patterns`.
  virtual fs::path fetch_model(const std::string& name,
                               const std::vector<std::string>& patterns) = 0;

  // Those that this host has. They may be used for as long as it lives.
  virtual Libraries libraries() { return {}; }
};

// The whole command line, without the program's name. Returns the exit status. A rank of a job
// that fails ends the process instead, since its other threads may be blocked in transfers.
int run_command(const std::vector<std::string>& arguments, Host& host);

}  // namespace farspan
