#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/options.h"
#include "data/dataset.h"
#include "model/source.h"
#include "plan/layout.h"

namespace farspan {

// Everything about a training run that one process can check alone.
struct Job {
  Options options;  // with the defaults that depend on the model and the data filled in
  Layout layout;
  ModelSource model;
  Dataset data;
  std::optional<Dataset> held_out;
  std::vector<std::string> warnings;

  // The step at which the run ends.
  int64_t last_step() const;

  // What ranks (Scope::kJob) or a resumed run (Scope::kMathematics) must agree on, by name.
  std::map<std::string, std::string> identity(Scope scope) const;
};

// Throws InputError for options that contradict each other or the number of ranks.
Layout check_options(const Options& options, int ranks);

// `text` says how to read text files and where to cache tokens; the rest of it is filled in here.
Job make_job(Options options, const Layout& layout, ModelSource model, DataSource text);

}  // namespace farspan
