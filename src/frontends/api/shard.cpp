#include <c10/util/ScopeExit.h>
#include <torch/serialize.h>

#include <sstream>

#include "frontends/api/access.h"

namespace farspan::inline v1 {
namespace {

// Each parameter once, in the innermost unit that holds all its uses; a shared one in the module.
void find_weights(const torch::nn::Module& module, const std::string& prefix, int unit,
                  const std::vector<const torch::nn::Module*>& units,
                  std::vector<std::string>& names,
                  std::vector<ShardedModuleState::Weight>& weights) {
  if (const auto own = std::ranges::find(units, &module); own != units.end()) {
    unit = static_cast<int>(own - units.begin());
    names[unit] = prefix.empty() ? "the model" : prefix.substr(0, prefix.size() - 1);
  }
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    const at::Tensor& leaf = item.value();
    if (!leaf.defined()) continue;
    const auto seen = std::ranges::find_if(
        weights, [&](const auto& weight) { return weight.leaf.is_same(leaf); });
    if (seen == weights.end()) {
      weights.push_back({prefix + item.key(), unit, leaf,
                         leaf.variable_data().requires_grad_(leaf.requires_grad())});
    } else if (seen->unit != unit) {
      seen->unit = 0;
    }
  }
  for (const auto& child : module.named_children()) {
    find_weights(*child.value(), prefix + child.key() + ".", unit, units, names, weights);
  }
}

Tensors buffers_of(const torch::nn::Module& module) {
  Tensors buffers = module.buffers();
  std::erase_if(buffers, [](const at::Tensor& buffer) { return !buffer.defined(); });
  return buffers;
}

}  // namespace

ShardedModule::ShardedModule(std::shared_ptr<torch::nn::Module> module, const Group& group,
                             const ShardOptions& options)
    : module_(std::move(module)), units_{module_.get()} {
  for (const auto& unit : options.units) units_.push_back(unit.get());
  std::vector<std::string> names(units_.size());
  std::vector<ShardedModuleState::Weight> weights;
  find_weights(*module_, "", 0, units_, names, weights);
  if (std::ranges::count(names, "") > 0)
    throw InputError("units must be submodules of the module, each given once");
  const Splits splits = Access::splits(*module_);
  for (ShardedModuleState::Weight& weight : weights) weight.split = splits.of(weight.leaf);
  state_ = ShardedModuleState::make(names, std::move(weights),
                                    {options.zero,
                                     options.wire,
                                     Access::communicator(group),
                                     splits.communicator,
                                     {},
                                     [whole = module_] { return buffers_of(*whole); }});
}

Tensors ShardedModule::run(const torch::nn::Module& unit, const std::function<Tensors()>& forward) {
  const auto found = std::ranges::find(units_, &unit);
  if (found == units_.end())
    throw InputError("this {} is neither the sharded module nor one of its units", unit.name());
  const std::shared_ptr<UnitCall> call = state_->open(static_cast<int>(found - units_.begin()));
  if (!call) return forward();
  Tensors outputs;
  try {
    outputs = forward();
  } catch (...) {
    state_->close(call, {});
    throw;
  }
  return state_->close(call, std::move(outputs));
}

at::Tensor ShardedModule::run(const torch::nn::Module& unit,
                              const std::function<at::Tensor()>& forward) {
  return run(unit, std::function<Tensors()>([&] { return Tensors{forward()}; }))[0];
}

void ShardedModule::no_sync(const std::function<void()>& steps) {
  const auto restore =
      c10::make_scope_exit([this, was = state_->set_sync(false)] { state_->set_sync(was); });
  steps();
}

Tensors ShardedModule::parameters() const {
  return named_parameters().values();
}

torch::OrderedDict<std::string, at::Tensor> ShardedModule::named_parameters() const {
  torch::OrderedDict<std::string, at::Tensor> shards;
  for (const ShardedModuleState::Weight& weight : state_->weights())
    shards.insert(weight.name, weight.shard);
  return shards;
}

double ShardedModule::clip_grad_norm_(double max_norm, double norm_type) {
  return state_->clip(max_norm, norm_type);
}

void ShardedModule::save(const std::filesystem::path& folder, torch::optim::Optimizer* optimizer) {
  Extras extras;
  Tensors notes = buffers_of(*module_);
  if (optimizer != nullptr) read_optimizer(*optimizer, *state_, extras, notes);
  std::ostringstream bytes;
  torch::save(notes, bytes);
  extras.notes = bytes.str();
  save_module(*state_, folder, extras);
}

void ShardedModule::load(const std::filesystem::path& folder, torch::optim::Optimizer* optimizer) {
  const c10::NoGradGuard no_grad;
  Extras extras = load_module(*state_, folder);
  Tensors notes;
  std::istringstream bytes(extras.notes);
  torch::load(notes, bytes, at::Device(at::kCPU));
  const Tensors buffers = buffers_of(*module_);
  if (notes.size() < buffers.size())
    throw InputError("{} lacks some of this model's buffers", folder.string());
  for (size_t i = 0; i < buffers.size(); ++i) buffers[i].copy_(notes[i]);
  if (optimizer != nullptr)
    restore_optimizer(*optimizer, *state_, extras, std::span(notes).subspan(buffers.size()));
}

std::map<std::string, at::Tensor> ShardedModule::full_state_dict() {
  state_->wait_for_weights();
  std::map<const c10::TensorImpl*, at::Tensor> wholes;
  for (size_t i = 0; i < state_->weights().size(); ++i) {
    wholes[state_->weights()[i].leaf.unsafeGetTensorImpl()] = whole_weight(*state_, i);
  }
  std::map<std::string, at::Tensor> state;
  for (const auto& item : module_->named_parameters())
    state[item.key()] = wholes.at(item.value().unsafeGetTensorImpl());
  for (const auto& item : module_->named_buffers())
    state[item.key()] = item.value().to(at::kCPU, false, /*copy=*/true);
  return state;
}

}  // namespace farspan::inline v1
