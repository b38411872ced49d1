#pragma once

#include <optional>
#include <string>
#include <vector>

#include "frontends/cli/options.h"
#include "sites/handshake.h"
#include "train/job.h"

namespace farspan {

// What one site knows about a job before it has met the other: the user's options, checked and with
// their defaults filled in, and the files that they name. A cloud's lack what the edge will send.
struct JobInputs {
  Options options;
  Layout layout;
  ModelSource model;
  std::optional<Dataset> data;
  std::optional<Dataset> held_out;
  ImageLoader images;
  Handshake::Order order;  // without its flags, which are in `options`
  std::vector<std::string> warnings;
  std::string rounds;  // in a star, what the summary says of them

  int64_t last_step() const;
};

// Throws InputError for options that contradict each other or the number of ranks.
Layout check_options(const Options& options, int ranks);

// Fills in the defaults that depend on the model and the layout. It reads no data.
JobInputs make_inputs(Options options, const Layout& layout, ModelSource model);

// For the value of --dtype, where auto depends on the device.
at::ScalarType compute_dtype(const Options& options);

}  // namespace farspan
