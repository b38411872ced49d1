#include "parallel/zero/sharded_model.h"

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "parallel/zero/bucket_plan.h"
#include "parallel/zero/tp_replicas.h"

namespace farspan {
namespace {

// Gloo announces a receive behind the data that is already on the connection. With three transfers
// under way, each announcement has arrived before the link is free for what it asks for.
constexpr int kLanes = 3;
// Backward may run this many units ahead of the link, however large they are.
constexpr size_t kUnreducedUnits = 2;

std::shared_ptr<CommWorker> make_worker(const Mesh& mesh, bool posts_ahead) {
  if (mesh.worker) return mesh.worker;
  const bool has_lanes = posts_ahead && mesh.dp.size() > 1 && mesh.shard.allows_lanes() &&
                         mesh.replicate.allows_lanes();
  return std::make_shared<CommWorker>(mesh.context, has_lanes ? kLanes : 1);
}

// Buckets are reduced in this order, so the few weights with a dtype of their own hold up no
// others.
struct KindOrder {
  static auto key(const BucketKind& kind) {
    return std::tuple(kind.trainable, !kind.dtype, kind.dtype, kind.quantized);
  }
  bool operator()(const BucketKind& first, const BucketKind& second) const {
    return key(first) > key(second);
  }
};

}  // namespace

ShardedModel::ShardedModel(std::vector<Unit> units, ZeroSpec spec, Mesh mesh)
    : spec_(std::move(spec)),
      mesh_(std::move(mesh)),
      policy_(StoragePolicy::of(spec_, mesh_.shard.size(), {})),
      // On the device, so that one autograd thread runs all nodes, in order.
      anchor_(at::zeros({0}, mesh_.context.device()).requires_grad_()),
      submit_([this](const std::string& operation, std::function<void()> task) {
        return submit(operation, std::move(task));
      }),
      worker_(make_worker(mesh_, spec_.posts_ahead)) {
  std::set<BucketKind, KindOrder> kinds;
  for (Unit& unit : units) {
    for (const Parameter* parameter : unit.parameters)
      kinds.insert(BucketKind::of(*parameter, spec_.storage));
    const size_t count = unit.parameters.size();
    units_.push_back({std::move(unit), std::vector<size_t>(count)});
  }
  for (const BucketKind& kind : kinds) make_buckets(kind);
  std::ranges::copy_if(all_slices(), std::back_inserter(slices_), &Slice::is_here);
  prefetcher_ = make_prefetcher();
}

void ShardedModel::make_buckets(const BucketKind& kind) {
  std::vector<std::vector<int64_t>> bytes;
  std::vector<std::vector<size_t>> places;  // in the unit's list of parameters
  for (const UnitState& unit : units_) {
    bytes.emplace_back();
    places.emplace_back();
    for (size_t i = 0; i < unit.parameters.size(); ++i) {
      if (BucketKind::of(*unit.parameters[i], spec_.storage) != kind) continue;
      bytes.back().push_back(unit.parameters[i]->padded_numel() * int64_t{sizeof(float)});
      places.back().push_back(i);
    }
  }
  // Weights that exist only while their unit runs cannot share memory with another unit's.
  const bool joins_units = policy_.keeps_whole_weights && !kind.quantized;
  for (const auto& members :
       plan_buckets(bytes, spec_.bucket_bytes, joins_units, spec_.splits_units)) {
    BucketState state;
    std::vector<Parameter*> parameters;
    for (const auto& [unit, index] : members) {
      parameters.push_back(units_[unit].parameters[places[unit][index]]);
      units_[unit].buckets[places[unit][index]] = buckets_.size();
      if (state.units.empty() || state.units.back() != unit) state.units.push_back(unit);
    }
    std::string name = units_[state.units.back()].name;
    if (state.units.size() > 1) name += " to " + units_[state.units.front()].name;
    ZeroSpec spec = spec_;
    // Backward takes twice as long as forward, so it should carry two thirds of the bytes.
    if (buckets_.size() % 3 == 1) spec.splits_all_reduce = false;
    state.bucket = std::make_unique<Bucket>(name, parameters, spec, mesh_);
    // The loss adds to its weight's gradient in forward already.
    state.bucket->before_gradient = [this] { deferred_update_.finish(); };
    deferred_update_.add(*state.bucket);
    buckets_.push_back(std::move(state));
  }
}

std::vector<Slice> ShardedModel::all_slices() const {
  std::vector<Slice> slices;
  for (const BucketState& state : buckets_)
    std::ranges::move(state.bucket->slices(), std::back_inserter(slices));
  return slices;
}

Prefetcher ShardedModel::make_prefetcher() const {
  std::vector<int64_t> bytes(units_.size());
  for (const BucketState& state : buckets_) {
    bytes[state.units.front()] += state.bucket->weights().gathered_bytes();
  }
  return {bytes, spec_.prefetch_bytes};
}

Work ShardedModel::submit(const std::string& operation, std::function<void()> task) {
  collective_log_.add(operation);
  if (spec_.order_check == OrderCheck::kOncePerStep)
    return worker_->submit(operation, std::move(task));
  return worker_->submit(
      operation, [collective_log = collective_log_, replicas = mesh_.dp, task = std::move(task)] {
        collective_log.compare(replicas);
        task();
      });
}

void ShardedModel::pace() {
  if (!policy_.keeps_whole_gradient) lead_.mark(mesh_.context.device());
  mesh_.context.tick();
}

void ShardedModel::acquire(int unit, bool backward) {
  UnitState& state = units_[unit];
  ++state.readers;
  for (const size_t index : state.buckets) deferred_update_.prepare(*buckets_[index].bucket);
  if (gathers_by_unit()) {
    collective_log_.add((backward ? "backward of " : "forward of ") + state.name);
    const bool training = phase_ != Phase::kForward || c10::GradMode::is_enabled();
    if (phase_ == Phase::kForward)
      horizon_ = training ? Prefetcher::Horizon::kPass : Prefetcher::Horizon::kForward;
    prefetcher_.record({unit, backward}, training);
    for (const size_t index : state.buckets)
      buckets_[index].bucket->weights().start_gather(submit_);
    prefetch_and_reshard();
  } else {
    gather_all();
  }
  for (const size_t index : state.buckets) {
    BucketWeights& weights = buckets_[index].bucket->weights();
    weights.await();
    weights.decode();
  }
}

// The order is fixed, so it is the same on every rank whichever units that rank runs.
void ShardedModel::gather_all() {
  for (size_t i = buckets_.size(); i-- > 0;) buckets_[i].bucket->weights().start_gather(submit_);
}

void ShardedModel::start_gradient_gathers() {
  for (size_t i = buckets_.size(); i-- > 0;) buckets_[i].bucket->gradients().start_gather(submit_);
}

void ShardedModel::release(int unit) {
  if (--units_[unit].readers == 0) {
    for (const size_t index : units_[unit].buckets)
      buckets_[index].bucket->weights().free_decoded();
  }
  if (gathers_by_unit()) prefetch_and_reshard();
}

// Keeps the units that are running or are predicted to run next unsharded, and no others.
void ShardedModel::prefetch_and_reshard() {
  const std::vector<int> ahead = prefetcher_.ahead(horizon_);
  for (const BucketState& state : buckets_) {
    const int unit = state.units.front();
    if (units_[unit].readers == 0 && std::ranges::find(ahead, unit) == ahead.end()) {
      state.bucket->weights().release();
    }
  }
  for (const int unit : ahead) {
    for (const size_t index : units_[unit].buckets)
      buckets_[index].bucket->weights().start_gather(submit_);
  }
  int64_t held = 0;
  for (const BucketState& state : buckets_) {
    if (state.bucket->weights().are_gathered()) held += state.bucket->weights().gathered_bytes();
  }
  peak_gathered_ = std::max(peak_gathered_, held);
}

// Note [Unit boundaries]: a call is bracketed by two autograd nodes. Autograd runs the newest ready
// node first, so the node of leave() runs before all of the call's own, and that of enter() after
// them. An edge from one to the other makes both run whichever parameters the call used, so the
// transfers that they launch are the same on every rank.

void ShardedModel::enter(const std::shared_ptr<UnitCall>& call) {
  const UnitState& unit = units_[call->unit];
  const auto node = std::make_shared<void*>();  // owned by the node, through its closure
  Tensors values = differentiable({anchor_}, [&] {
    ForwardResult traced{{}, {}, [this, call, node](const Tensors&, const Tensors& gradients) {
                           finish_call_backward(*call, gradients);
                           return Tensors{};
                         }};
    for (size_t i = 0; i < unit.parameters.size(); ++i)
      traced.outputs.push_back(value_of(call->unit, i));
    traced.outputs.push_back(anchor_.new_empty({0}));
    return traced;
  });
  call->token = values.back();
  *node = call->token.grad_fn().get();
  call->node = node;
  values.pop_back();
  for (size_t i = 0; i < unit.parameters.size(); ++i) {
    if (!unit.parameters[i]->trainable()) values[i] = values[i].detach();
  }
  call->values = std::move(values);
}

at::Tensor ShardedModel::value_of(int unit, size_t parameter) const {
  const UnitState& state = units_[unit];
  return buckets_[state.buckets[parameter]].bucket->value_of(*state.parameters[parameter]);
}

Tensors ShardedModel::leave(const std::shared_ptr<UnitCall>& call, Tensors outputs) {
  // The call's nodes own it, so it must not own them.
  const at::Tensor token = std::exchange(call->token, {});
  call->values.clear();
  const auto is_traced = [](const at::Tensor& t) { return t.defined() && t.requires_grad(); };
  Tensors traced;
  std::ranges::copy_if(outputs, std::back_inserter(traced), is_traced);
  if (traced.empty() || !c10::GradMode::is_enabled()) return outputs;
  call->state = UnitCall::State::kAwaitingBackward;
  ++units_[call->unit].open_calls;

  Tensors inputs = traced;
  inputs.push_back(token);
  const Tensors results = differentiable(inputs, [&] {
    // New tensors, not views: editing one in place must not cut this node out of the graph.
    for (at::Tensor& output : traced) output = output.tensor_data();
    return ForwardResult{traced, {}, [this, call](const Tensors&, const Tensors& gradients) {
                           observer_->on_enter_backward(call);
                           return gradients;
                         }};
  });
  auto next = results.begin();
  for (at::Tensor& output : outputs) {
    if (is_traced(output)) output = *next++;
  }
  return outputs;
}

std::shared_ptr<UnitCall> ShardedModel::open(int unit, bool reads_in_backward) {
  pace();
  acquire(unit, false);
  auto call =
      std::make_shared<UnitCall>(UnitCall{.unit = unit, .reads_in_backward = reads_in_backward});
  enter(call);
  return call;
}

Tensors ShardedModel::close(const std::shared_ptr<UnitCall>& call, Tensors outputs) {
  for (at::Tensor& output : outputs) {
    const auto holds = [&](size_t index) {
      return buckets_[index].bucket->weights().is_transient_view(output);
    };
    if (output.defined() && std::ranges::any_of(units_[call->unit].buckets, holds))
      output = output.clone();
  }
  release(call->unit);
  return leave(call, std::move(outputs));
}

Tensors ShardedModel::run(int unit, const Tensors& inputs, const TensorFunction& function,
                          BackwardMode backward) {
  const std::vector<Parameter*>& parameters = units_.at(unit).parameters;
  const std::shared_ptr<UnitCall> call = open(unit, backward != BackwardMode::kNeedsNothing);
  Tensors arguments = std::move(call->values);
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  const TensorFunction with_weights = [parameters, function](const Tensors& all) {
    const auto first_input = all.begin() + std::ssize(parameters);
    const UnshardGuard guard(parameters, {all.begin(), first_input});
    return function({first_input, all.end()});
  };
  return close(call, backward == BackwardMode::kRecomputes ? recomputed(arguments, with_weights)
                                                           : with_weights(arguments));
}

void ShardedModel::on_enter_backward(const std::shared_ptr<UnitCall>& call) {
  if (phase_ == Phase::kForward) throw Error("a sharded model needs its own backward()");
  start_call_backward(*call);
}

void ShardedModel::start_call_backward(UnitCall& call) {
  call.state = UnitCall::State::kInBackward;
  if (call.reads_in_backward) acquire(call.unit, true);
}

void ShardedModel::finish_call_backward(UnitCall& call, const Tensors& gradients) {
  UnitState& unit = units_[call.unit];
  for (size_t i = 0; i < std::min(gradients.size(), unit.parameters.size()); ++i) {
    if (gradients[i].defined()) unit.parameters[i]->gradient().add_(gradients[i]);
  }
  observer_->on_leave_backward(call);
  unit.visited = true;
  pace();
  using enum UnitCall::State;
  const UnitCall::State state = std::exchange(call.state, kDone);
  if (state == kAwaitingBackward || state == kInBackward)
    unit.open_calls = std::max(0, unit.open_calls - 1);
  if (state == kInBackward && call.reads_in_backward) release(call.unit);
  reduce_ready_buckets(false);
}

void ShardedModel::reduce_ready_buckets(bool everything) {
  const bool last = phase_ == Phase::kLastBackward;
  if (spec_.cadence == Cadence::kPerStep && !last) return;
  const auto finished = [&](int unit) {
    return units_[unit].visited && !observer_->expects_gradients(unit);
  };
  for (BucketState& state : buckets_) {
    if (state.reduced || !state.bucket->policy().trainable) continue;
    if (!everything && !std::ranges::all_of(state.units, finished)) {
      // Below ZeRO-3 the ranks may run different units, so buckets are reduced in one fixed order.
      if (!gathers_by_unit()) return;
      continue;
    }
    state.reduced = true;
    state.bucket->gradients().start_reduce(submit_, phase_ != Phase::kBackward);
    if (last && on_reduction_)
      on_reduction_(state.bucket->slices(), state.bucket->gradients().reduction());
    if (!policy_.keeps_whole_gradient) limit_unreduced_gradients(state);
  }
}

// A whole gradient is held until it has been reduced, so backward must not run far ahead of the
// link.
void ShardedModel::limit_unreduced_gradients(const BucketState& newest) {
  reducing_.push_back(&newest);
  const auto is_too_much = [&] {
    int64_t bytes = 0;
    size_t units = 0;
    for (size_t i = 0; i < reducing_.size(); ++i) {
      bytes += reducing_[i]->bucket->gradients().whole_bytes();
      // The next micro-batch gives a unit a second gradient, so only a run of its buckets is one.
      const bool goes_on = i > 0 && reducing_[i] > reducing_[i - 1] &&
                           reducing_[i]->units.front() == reducing_[i - 1]->units.back();
      units += goes_on ? 0 : 1;
    }
    return units > kUnreducedUnits && bytes > spec_.prefetch_bytes;
  };
  while (is_too_much()) {
    reducing_.front()->bucket->gradients().await();
    reducing_.pop_front();
  }
}

void ShardedModel::backward(const Tensors& outputs, const Tensors& gradients, bool last) {
  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined() || !outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    if (!gradients.empty()) seeds.push_back(gradients.at(i));
  }
  begin_backward(last);
  const c10::AutogradState state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(state); });
  // On a GPU, backward would otherwise move to a thread that all ranks of the process share.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (!roots.empty()) torch::autograd::backward(roots, seeds);
  end_backward();
}

void ShardedModel::set_gradient_source(int source) {
  for (const BucketState& state : buckets_) state.bucket->gradients().set_source(source);
}

void ShardedModel::begin_backward(bool last) {
  deferred_update_.finish();
  phase_ = last ? Phase::kLastBackward : Phase::kBackward;
  horizon_ = last ? Prefetcher::Horizon::kPass : Prefetcher::Horizon::kNextPass;
}

void ShardedModel::end_backward() {
  const bool last = phase_ != Phase::kBackward;
  // A rank that ran no unit must still take part in the others' all-gathers.
  if (!gathers_by_unit()) gather_all();
  reduce_ready_buckets(true);
  phase_ = Phase::kForward;
  prefetcher_.end_pass();
  for (UnitState& unit : units_) unit.visited = false;
  for (BucketState& state : buckets_) {
    state.reduced = false;
    state.bucket->weights().free_preview();
  }
  if (!last) return;

  wait_and_reshard();
  for (UnitState& unit : units_) unit.open_calls = 0;
  all_reduce_tp_replicated(mesh_, slices_);
}

void ShardedModel::wait_and_reshard() {
  if (spec_.order_check == OrderCheck::kEveryCollective) submit("end of the step", [] {}).wait();
  for (const BucketState& state : buckets_) {
    state.bucket->gradients().await();
    state.bucket->weights().await();
    state.bucket->weights().release();
  }
  reducing_.clear();
}

void ShardedModel::on_masters_changed(Casts casts) {
  for (const BucketState& state : buckets_) state.bucket->weights().on_masters_changed(casts);
}

void ShardedModel::clear_gradients() {
  for (const BucketState& state : buckets_) state.bucket->gradients().clear();
  collective_log_ = {};
}

std::optional<std::string> ShardedModel::non_finite_gradient() const {
  for (const BucketState& state : buckets_) {
    if (auto name = state.bucket->gradients().find_non_finite()) return name;
  }
  return std::nullopt;
}

int64_t ShardedModel::transient_bytes() const {
  int64_t bytes = 0;
  for (const BucketState& state : buckets_)
    bytes +=
        state.bucket->weights().transient_bytes() + state.bucket->gradients().transient_bytes();
  return bytes;
}

ShardedModel::PersistentBytes ShardedModel::persistent_bytes() const {
  PersistentBytes total;
  for (const BucketState& state : buckets_) {
    total.weights += state.bucket->weights().persistent_bytes();
    total.gradients += state.bucket->gradients().persistent_bytes();
  }
  return total;
}

}  // namespace farspan
