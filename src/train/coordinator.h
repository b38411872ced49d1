#pragma once

#include <functional>

#include "sites/reconnect.h"
#include "sites/star/central_model.h"
#include "sites/star/terms.h"
#include "train/run.h"

namespace farspan {

struct CoordinatorSpec {
  SiteSpec link;
  int sites = 1;
  int min_sites = 1;
  star::Terms terms;  // without a site's name
  std::optional<star::OuterSpec> outer;
};

// The tensors that a job trains, in the order in which backward finishes them.
std::vector<star::TensorFacts> trained_tensors(const ModelSpec& model);

// Runs the rounds of a star from where the output folder left off, writes the model, and stays
// until the sites have theirs. `job` has no data. Returns 0, or the signal for which it has saved
// and stopped; `listen_for_stop` is as in RunHooks.
int run_coordinator(const Job& job, const CoordinatorSpec& spec,
                    const std::function<std::function<int()>()>& listen_for_stop,
                    RunObserver& observer, Console& console);

}  // namespace farspan
