#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "optim/optimizer.h"
#include "sites/star/transfer.h"

namespace farspan::star {

// SGD with Nesterov momentum on the sites' mean change, as in DiLoCo.
struct OuterSpec {
  double learning_rate = 1;
  double momentum = 0;
};

struct CentralSpec {
  OptimizerSpec optimizer;
  double clip = 0;
  double norm_type = 2;
  Wire wire = Wire::kExact;
  std::optional<OuterSpec> outer;  // if the sites take local steps
};

// A round's sum, as the sites get it.
struct RoundSum {
  std::vector<std::string> fragments;
  std::vector<bool> used;  // by tensor
};

// The coordinator's copy of the trained weights, and of their optimizer's state. It holds no frozen
// weight, and changes only by sums as the sites decode them, so that all copies stay equal.
class CentralModel {
 public:
  // The weights are zero until they are loaded or resumed.
  CentralModel(const std::vector<TensorFacts>& tensors, const CentralSpec& spec, const Mesh& mesh);

  const ShardedModel& model() const { return model_; }
  const FragmentPlan& plan() const { return transfer_.plan(); }
  std::vector<StatePart> state() const;

  // How many roles of the state a site needs in order to take a step, and one fragment of one.
  uint8_t roles_for_sites() const;
  std::string encode_state(size_t role, size_t fragment) const;

  // What the sites get for the weighted mean of their updates. It changes nothing here.
  std::string encode_sum(size_t fragment, const at::Tensor& mean) const;
  // Makes `sum` the one to apply, and returns its norm.
  double load(const RoundSum& sum);
  // `update` counts from 1. Local steps use neither.
  void apply(double learning_rate, int64_t update);

 private:
  std::vector<Unit> make_units(const std::vector<TensorFacts>& tensors);

  CentralSpec spec_;
  std::deque<Parameter> parameters_;
  ShardedModel model_;
  Optimizer optimizer_;
  FragmentTransfer transfer_;
  SliceValues momentum_;            // of the outer optimizer
  std::vector<SliceValues> roles_;  // of the state that sites get
  double norm_ = 0;
};

}  // namespace farspan::star
