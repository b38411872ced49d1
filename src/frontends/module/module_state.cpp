#include "frontends/module/module_state.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/error.h"
#include "base/hash.h"
#include "comm/collectives.h"
#include "ops/kernels.h"

namespace farspan {
namespace {

void check_weights(const std::vector<ShardedModuleState::Weight>& weights,
                   const ShardedModuleState::Settings& settings) {
  if (settings.zero < 0 || settings.zero > 3)
    throw InputError("zero is {}; it must be 0, 1, 2 or 3", settings.zero);
  if (weights.empty()) throw InputError("the model has no parameters to shard");
  if (!weights[0].leaf.is_meta()) settings.replicas->check_device(weights[0].leaf);
  uint64_t hash = 0;
  for (const ShardedModuleState::Weight& weight : weights) {
    const at::Tensor& leaf = weight.leaf;
    const at::ScalarType dtype = leaf.scalar_type();
    if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
      throw InputError("{} is {}; parameters must be float32, bfloat16 or float16", weight.name,
                       c10::toString(dtype));
    }
    if (leaf.is_meta() || leaf.device() != weights[0].leaf.device()) {
      throw InputError("{} is on {}; all parameters must have their values, on one device",
                       weight.name, leaf.device().str());
    }
    hash = hash_text(fmt::format("{} {} {} {} {}", weight.name, weight.unit, leaf.sizes().vec(),
                                 c10::toString(dtype), leaf.requires_grad()),
                     hash);
  }
  for (const TensorKind kind : {TensorKind::kGradients, TensorKind::kWeights})
    Kernels::on(weights[0].leaf.device()).check_wire(wire_for(settings.wire, kind));
  settings.replicas->agree("what they shard",
                           fmt::format("zero {}, wire {}, {} parameters that hash to {}",
                                       settings.zero, settings.wire, weights.size(), to_hex(hash)));
}

// Replicas usually start alike, and then nothing but hashes need cross the link.
void broadcast_if_different(const Communicator& communicator, const Tensors& tensors) {
  if (communicator.size() == 1) return;
  std::vector<double> hashes;
  for (const at::Tensor& values : tensors) {
    const at::Tensor bytes = values.detach().cpu().contiguous();
    hashes.push_back(static_cast<double>(hash_bytes(bytes.const_data_ptr(), bytes.nbytes()) >> 11));
  }
  const auto all = all_gather_numbers(communicator.idle(), hashes);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (std::ranges::any_of(all, [&](const auto& theirs) { return theirs[i] != all[0][i]; })) {
      communicator.broadcast({tensors[i]});
    }
  }
}

// True in the forward of an autograd function, but not under no_grad or inference_mode.
bool will_be_recomputed() {
  return !c10::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() &&
         !c10::AutogradState::get_tls_state().get_fw_grad_mode();
}

// Note [Resharded leaves]: a backward that reaches a unit's weights by another way than its
// outputs would read freed memory. While they are resharded their version is raised, so autograd
// refuses.
void shift_version(const at::Tensor& leaf, int64_t by) {
  c10::VariableVersion counter = leaf.unsafeGetTensorImpl()->version_counter();
  counter.set_version(counter.current_version() + by);
}

}  // namespace

ShardedModuleState::ShardedModuleState(std::vector<Weight> weights, Settings settings)
    : weights_(std::move(weights)), settings_(std::move(settings)) {
  if (settings_.replicas->size() == 1) settings_.zero = 0;
}

std::shared_ptr<ShardedModuleState> ShardedModuleState::make(const std::vector<std::string>& units,
                                                             std::vector<Weight> weights,
                                                             Settings settings) {
  check_weights(weights, settings);
  std::shared_ptr<ShardedModuleState> state(
      new ShardedModuleState(std::move(weights), std::move(settings)));
  state->build(units);
  return state;
}

void ShardedModuleState::build(const std::vector<std::string>& names) {
  const c10::NoGradGuard no_grad;
  std::vector<Unit> units;
  units.reserve(names.size());
  for (const std::string& name : names) units.push_back({name, {}});
  units_.resize(units.size());
  Tensors first_values;
  for (const Weight& weight : weights_) {
    units_.at(weight.unit).weights.push_back(parameters_.size());
    Parameter& parameter = parameters_.emplace_back(weight.name, weight.leaf.sizes().vec(),
                                                    weight.leaf.requires_grad());
    parameter.dtype = weight.leaf.scalar_type();
    units[weight.unit].parameters.push_back(&parameter);
    first_values.push_back(weight.leaf);
  }
  if (!settings_.initial_value) broadcast_if_different(*settings_.replicas, first_values);

  const Group& all = settings_.replicas->idle();
  const WorkSizes sizes = work_sizes(/*on_gpus=*/all.is_nccl_backed());
  const ZeroSpec sharding{.zero = settings_.zero,
                          .gradients = {wire_for(settings_.wire, TensorKind::kGradients)},
                          .weights = {wire_for(settings_.wire, TensorKind::kWeights)},
                          .bucket_bytes = sizes.bucket_bytes,
                          .splits_units = sizes.splits_units};
  const RankContext& context = settings_.replicas->context();
  const Group alone(context, all.rank());
  const bool shards = settings_.zero > 0;
  model_ = std::make_unique<ShardedModel>(std::move(units), sharding,
                                          Mesh{context,
                                               all,
                                               alone,
                                               all,
                                               shards ? all : alone,
                                               shards ? alone : all,
                                               {},
                                               settings_.replicas->worker()});
  model_->observe(*this);
  std::map<std::string, Slice> by_name;
  for (const Slice& slice : model_->all_slices()) by_name.emplace(slice.piece.name, slice);
  for (const Weight& weight : weights_) slices_.push_back(by_name.at(weight.name));
  fill_masters();
}

void ShardedModuleState::fill_masters() {
  const auto initial_value = std::exchange(settings_.initial_value, nullptr);
  Tensors replicated = settings_.buffers();
  const auto failure = attempt_together(settings_.replicas->idle(), [&] {
    for (size_t i = 0; i < weights_.size(); ++i) {
      const at::Tensor& leaf = weights_[i].leaf;
      const at::Tensor own = shard_of(i, initial_value ? initial_value(i) : leaf);
      slices_[i].master.tensor().view_as(own).copy_(own.to(leaf.scalar_type()));
      move_into_bucket(i, own.sizes());
      if (initial_value && !is_sharded(i)) replicated.push_back(weights_[i].shard);
    }
  });
  if (failure) throw InputError("{}", *failure);
  broadcast_if_different(*settings_.replicas, replicated);
}

bool ShardedModuleState::is_sharded(size_t weight) const {
  return settings_.zero == 3 || (settings_.zero > 0 && parameters_[weight].trainable());
}

at::Tensor ShardedModuleState::shard_of(size_t weight, const at::Tensor& whole) const {
  const Region& region = slices_.at(weight).piece.region;
  if (whole.sizes() != at::IntArrayRef(region.shape)) {
    throw InputError("{} has the shape {}, but was given values of the shape {}",
                     weights_[weight].name, region.shape, whole.sizes().vec());
  }
  if (!is_sharded(weight)) return whole;
  // A shard is flat, but keeps its number of dimensions, by which users choose weight decay.
  Shape shape(std::max<size_t>(1, region.shape.size()), 1);
  shape[0] = region.end - region.begin;
  return whole.flatten().slice(0, region.begin, region.end).reshape(shape);
}

void ShardedModuleState::move_into_bucket(size_t weight, at::IntArrayRef shape) {
  const at::Tensor& leaf = weights_[weight].leaf;
  for (const at::Tensor& tensor : {leaf, weights_[weight].shard}) tensor.mutable_grad().reset();
  weights_[weight].shard.set_data(slices_[weight].master.tensor().view(shape));
  leaf.set_data(leaf.new_empty({0}));
  if (settings_.zero == 3) shift_version(leaf, 1);
  if (!leaf.requires_grad()) return;
  // For a loss that does not depend on any unit's outputs.
  leaf.register_hook([weak = weak_from_this()](const at::Tensor&) {
    if (const auto self = weak.lock()) self->start_backward();
  });
}

void ShardedModuleState::unshard(int unit) {
  UnitState& state = units_[unit];
  if (state.unshard_count++ > 0) return;
  const c10::InferenceMode ordinary(false);
  for (size_t i = 0; i < state.weights.size(); ++i) {
    const at::Tensor& leaf = weights_[state.weights[i]].leaf;
    leaf.set_data(model_->value_of(unit, i));
    if (settings_.zero == 3) shift_version(leaf, -1);
  }
  if (settings_.on_unshard) settings_.on_unshard(unit, true);
}

void ShardedModuleState::reshard(int unit) {
  if (--units_[unit].unshard_count > 0) return;
  if (settings_.on_unshard) settings_.on_unshard(unit, false);
  if (settings_.zero < 3) return;
  const c10::InferenceMode ordinary(false);
  for (const size_t weight : units_[unit].weights) {
    const at::Tensor& leaf = weights_[weight].leaf;
    leaf.set_data(at::empty({0}, leaf.options()));
    shift_version(leaf, 1);
  }
}

// Module.to() can give a shard new memory without changing it, as for the device "cpu:0".
void ShardedModuleState::reclaim_copied_shards() {
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const at::Tensor& shard = weights_[i].shard;
    const at::Tensor& master = slices_[i].master.tensor();
    if (shard.is_alias_of(master) || shard.dtype() != master.dtype() ||
        shard.device() != master.device() || shard.numel() != master.numel()) {
      continue;
    }
    shard.set_data(master.view_as(shard).copy_(shard));
    shards_may_differ_ = true;
  }
}

// Marks the gathered weights as stale if the optimizer may have changed the shards. Not every
// optimizer raises their version counters, so a change is assumed while any shard has a gradient.
void ShardedModuleState::sync_with_optimizer() {
  reclaim_copied_shards();
  for (size_t i = 0; i < weights_.size(); ++i) {
    const at::Tensor& shard = weights_[i].shard;
    const bool refrozen = shard.requires_grad() != parameters_[i].trainable();
    if (!shard.is_alias_of(slices_[i].master.tensor()) ||
        (refrozen && c10::GradMode::is_enabled())) {
      throw InputError(
          "{} was converted, moved, replaced, frozen or unfrozen after shard(); do that before",
          weights_[i].name);
    }
  }
  int64_t versions = 0;
  for (const Weight& weight : weights_) versions += weight.shard._version();
  if (std::exchange(versions_, versions) != versions ||
      (shards_may_differ_ && state_ == TrainingState::kIdle))
    model_->on_masters_changed();
  shards_may_differ_ = std::ranges::any_of(
      weights_, [](const Weight& weight) { return weight.shard.grad().defined(); });
  std::erase_if(calls_, [](const std::weak_ptr<UnitCall>& call) { return call.expired(); });
}

std::shared_ptr<UnitCall> ShardedModuleState::open(int unit) {
  if (state_ == TrainingState::kInBackward && torch::autograd::get_current_graph_task_id() < 0) {
    throw Error(
        "a backward of this model has failed, and its gradients and transfers are in an "
        "unknown state; start the job again from its last save");
  }
  if (units_.at(unit).unshard_count > 0) return nullptr;
  if (open_calls_ == 0 && state_ != TrainingState::kInBackward) sync_with_optimizer();
  if (will_be_recomputed()) ++units_[unit].recomputed_calls;
  std::shared_ptr<UnitCall> call = model_->open(unit, /*reads_in_backward=*/true);
  ++open_calls_;
  call->owner = shared_from_this();
  if (state_ != TrainingState::kInBackward) calls_.push_back(call);
  unshard(unit);
  return call;
}

Tensors ShardedModuleState::close(const std::shared_ptr<UnitCall>& call, Tensors outputs) {
  --open_calls_;
  outputs = model_->close(call, std::move(outputs));
  reshard(call->unit);
  return outputs;
}

void ShardedModuleState::start_backward() {
  const TrainingState before = std::exchange(state_, TrainingState::kInBackward);
  if (before == TrainingState::kInBackward) return;
  if (before == TrainingState::kIdle) {
    // The buckets are about to be used again, so what the user has not cleared moves out.
    for (size_t i = 0; i < weights_.size(); ++i) {
      at::Tensor& gradient = weights_[i].shard.mutable_grad();
      if (gradient.defined() && slices_[i].gradient.defined() &&
          gradient.is_alias_of(slices_[i].gradient.tensor())) {
        gradient = gradient.clone();
      }
    }
    model_->clear_gradients();
  }
  const auto& graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
  for (const std::weak_ptr<UnitCall>& weak : calls_) {
    const std::shared_ptr<UnitCall> call = weak.lock();
    const std::shared_ptr<void*> node = call ? call->node.lock() : nullptr;
    if (!node || !graph.contains(static_cast<torch::autograd::Node*>(*node))) continue;
    pending_.insert(call.get());
    ++units_[call->unit].pending_calls;
  }
  model_->begin_backward(sync_gradients_);
  torch::autograd::Engine::get_default_engine().queue_callback(
      [self = shared_from_this()] { self->finish_backward(); });
}

void ShardedModuleState::on_enter_backward(const std::shared_ptr<UnitCall>& call) {
  start_backward();
  model_->start_call_backward(*call);
  unfinished_.push_back(call);
  unshard(call->unit);
}

void ShardedModuleState::take_gradients(int unit) {
  const c10::NoGradGuard no_grad;
  for (const size_t weight : units_[unit].weights) {
    const at::Tensor gradient = std::exchange(weights_[weight].leaf.mutable_grad(), {});
    if (gradient.defined()) parameters_[weight].gradient().add_(gradient);
  }
}

void ShardedModuleState::on_leave_backward(const UnitCall& call) {
  UnitState& unit = units_[call.unit];
  int& count = pending_.erase(&call) > 0 ? unit.pending_calls : unit.recomputed_calls;
  count = std::max(0, count - 1);
  take_gradients(call.unit);
  reshard(call.unit);
  std::erase_if(unfinished_,
                [&](const std::shared_ptr<UnitCall>& other) { return other.get() == &call; });
}

void ShardedModuleState::finish_backward() {
  const c10::NoGradGuard no_grad;
  // autograd.grad() runs only the nodes that its inputs need.
  while (!unfinished_.empty()) model_->finish_call_backward(*std::shared_ptr(unfinished_.back()));
  for (int unit = 0; unit < std::ssize(units_); ++unit) {
    take_gradients(unit);
    units_[unit].pending_calls = units_[unit].recomputed_calls = 0;
  }
  pending_.clear();
  model_->end_backward();
  state_ = sync_gradients_ ? TrainingState::kIdle : TrainingState::kAccumulating;
  if (!sync_gradients_) return;

  shards_may_differ_ = true;
  const std::vector<bool> is_used = were_used(slices_);
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (!is_used[i]) continue;
    const at::Tensor& shard = weights_[i].shard;
    const at::Tensor mean =
        slices_[i].gradient.tensor().div_(settings_.replicas->size()).view_as(shard);
    shard.mutable_grad() = shard.grad().defined() ? shard.grad().add_(mean) : mean.variable_data();
  }
  settings_.replicas->broadcast(settings_.buffers());
  if (settings_.on_gradients) settings_.on_gradients();
}

void ShardedModuleState::check_synced(const char* purpose) const {
  if (state_ == TrainingState::kIdle && open_calls_ == 0) return;
  throw InputError(
      "{} was called in the middle of a step; the step's last backward must come first, "
      "outside no_sync",
      purpose);
}

const Mesh& ShardedModuleState::wait_and_reshard(const char* purpose) {
  check_synced(purpose);
  wait_for_weights();
  return model_->mesh();
}

void ShardedModuleState::wait_for_weights() {
  if (state_ == TrainingState::kInBackward || open_calls_ > 0)
    throw InputError("full_state_dict was called in the middle of a forward or a backward");
  model_->wait_and_reshard();
  reclaim_copied_shards();
}

double ShardedModuleState::clip(double limit, double p,
                                const std::optional<std::set<size_t>>& chosen) const {
  check_synced("clip_grad_norm_");
  std::vector<ClippedTensor> all;
  all.reserve(weights_.size());
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (chosen && !chosen->contains(i)) continue;
    all.push_back({weights_[i].shard, is_sharded(i), weights_[i].split.has_value()});
  }
  return clip_gradients(all, limit, p, settings_.replicas.get(), settings_.tensor.get());
}

}  // namespace farspan
