#include "engine/toy.h"

#include <cmath>
#include <deque>

#include "base/hash.h"
#include "optim/norm.h"
#include "sites/step_statistics.h"

namespace farspan {
namespace {

std::string toy_unit_name(size_t unit) {
  return {static_cast<char>('A' + unit)};
}

std::string toy_weight_name(size_t unit, size_t index) {
  return fmt::format("{}.{}", toy_unit_name(unit), index);
}

Piece toy_piece(std::string name, const ToyWeight& weight, int rank, int ranks) {
  if (!weight.split) return {std::move(name), Region::whole(weight.shape), {0, ranks}};
  const Interval part = even_part(weight.shape[*weight.split], ranks, rank);
  return {std::move(name),
          Region::slice(weight.shape, *weight.split, part.start, part.length),
          {rank, 1}};
}

std::vector<Unit> make_toy_units(const ToyJob& job, const Group& tensor,
                                 std::deque<Parameter>& parameters) {
  std::vector<Unit> units;
  for (size_t u = 0; u < job.units.size(); ++u) {
    units.push_back({toy_unit_name(u), {}});
    for (size_t i = 0; i < job.units[u].size(); ++i) {
      const ToyWeight& weight = job.units[u][i];
      const auto piece = [&](int rank) {
        return toy_piece(toy_weight_name(u, i), weight, rank, tensor.size());
      };
      units.back().parameters.push_back(&parameters.emplace_back(
          std::vector{piece(tensor.rank())}, weight.trainable, piece(0).region.count()));
    }
  }
  return units;
}

void step_plainly(const ToyJob& job, ToyResult& result) {
  const c10::NoGradGuard no_grad;
  Tensors flat;
  result.gradients.clear();
  for (auto& [name, weight] : result.weights) {
    if (!weight.grad().defined()) continue;
    result.gradients[name] = std::exchange(weight.mutable_grad(), {});
    flat.push_back(result.gradients[name].flatten().to(at::kDouble));
  }
  const auto norm = at::linalg_vector_norm(at::cat(flat), job.norm_type).item<double>();
  result.norms.assign(job.layout.ranks, norm);
  const double factor = job.clip > 0 ? std::min(1.0, job.clip / (norm + 1e-6)) : 1;
  for (const auto& [name, gradient] : result.gradients) {
    const at::Tensor& weight = result.weights[name];
    if (weight.dim() >= 2) weight.mul_(1 - kToyLearningRate * job.optimizer.weight_decay);
    weight.sub_(gradient * (kToyLearningRate * factor));
  }
}

}  // namespace

at::Tensor Toy::input(const Shape& shape, int draw) const {
  return noise(shape, mix(mix(replica + 1, step), draw));
}

Named first_toy_weights(const ToyJob& job) {
  Named weights;
  for (size_t u = 0; u < job.units.size(); ++u) {
    for (size_t i = 0; i < job.units[u].size(); ++i) {
      const std::string name = toy_weight_name(u, i);
      weights[name] = noise(job.units[u][i].shape, hash_text(name)) / 4;
    }
  }
  return weights;
}

double train_toy_rank(const ToyJob& job, const Rank& rank, std::vector<StatePart>& gradients,
                      std::vector<StatePart>& state) {
  const Mesh mesh = Mesh::make(rank.context, job.layout, rank.world, rank.make_group);
  TensorParallelGroup tensor(mesh);
  std::deque<Parameter> parameters;
  const std::vector<Unit> units = make_toy_units(job, mesh.tp, parameters);
  ZeroSpec settings = job.settings;
  settings.zero = job.layout.zero;
  ShardedModel model(units, settings, mesh);
  Optimizer optimizer(model, job.optimizer);
  const Named first = first_toy_weights(job);
  for (const Slice& slice : model.slices()) {
    slice.master.tensor().copy_(cut_region(first.at(slice.piece.name), slice.piece.region));
    if (slice.copy.defined()) slice.copy.copy_(slice.master.tensor());
  }

  const auto run = [&](int unit, const at::Tensor& input, const ToyLayer& layer) {
    const auto function = [&units, unit, layer](const Tensors& inputs) {
      Tensors weights;
      for (const Parameter* parameter : units[unit].parameters) {
        weights.push_back(parameter->value());
      }
      return Tensors{layer(weights, inputs.empty() ? at::Tensor() : inputs[0])};
    };
    return model.run(unit, input.defined() ? Tensors{input} : Tensors{}, function, job.backward)[0];
  };
  const auto backward = [&](const at::Tensor& loss, bool last) { model.backward(loss, last); };

  if (job.before) job.before(rank, model, optimizer);
  double norm = 0;
  for (int step = 1; step <= job.steps; ++step) {
    job.script({job.layout.replica_of(rank.index), step, tensor, run, backward});
    norm =
        *combine_over_ranks(model, {.grad_norm = local_norm(model, job.norm_type)}, job.norm_type)
             .grad_norm;
    gradients.clear();
    for (const Slice& slice : model.slices()) {
      if (!slice.has_gradient()) continue;
      gradients.push_back({slice.piece, StateRole::kWeight, slice.gradient.decoded().clone()});
    }
    optimizer.step({kToyLearningRate, clip_factor(norm, job.clip), step});
    model.clear_gradients();
  }
  if (job.after) job.after(rank, model, optimizer);
  state = optimizer.state();
  for (const Slice& slice : model.slices()) {
    if (!slice.gradient.defined()) state.push_back({slice.piece, StateRole::kWeight, slice.master});
  }
  state = snapshot(std::move(state));
  return norm;
}

ToyResult train_toy(const ToyJob& job, const Cluster& cluster) {
  std::vector<std::vector<StatePart>> gradients(cluster.size());
  std::vector<std::vector<StatePart>> state(cluster.size());
  std::vector<double> norms(cluster.size());
  cluster.run([&](const Rank& rank) {
    norms[rank.index] = train_toy_rank(job, rank, gradients[rank.index], state[rank.index]);
  });
  return {assemble(gradients), assemble(state), assemble(state, StateRole::kFirstMoment),
          assemble(state, StateRole::kSecondMoment), norms};
}

ToyResult train_toy(const ToyJob& job) {
  return train_toy(job, Cluster(job.layout.ranks));
}

ToyResult train_toy_plainly(const ToyJob& job) {
  ToyResult result{.weights = first_toy_weights(job)};
  const auto run = [&](int unit, const at::Tensor& input, const ToyLayer& layer) {
    Tensors weights;
    for (size_t i = 0; i < job.units[unit].size(); ++i) {
      const at::Tensor& weight = result.weights.at(toy_weight_name(unit, i));
      weights.push_back(weight.requires_grad_(job.units[unit][i].trainable));
    }
    return layer(weights, input);
  };
  const auto backward = [](const at::Tensor& loss, bool) {
    if (loss.defined()) loss.backward();
  };
  TensorParallelGroup alone;
  for (int step = 1; step <= job.steps; ++step) {
    for (int replica = 0; replica < job.layout.replicas(); ++replica) {
      job.script({replica, step, alone, run, backward});
    }
    step_plainly(job, result);
  }
  return result;
}

AssertionResult trains_as_plain_autograd(const ToyJob& job) {
  const ToyResult expected = train_toy_plainly(job);
  const ToyResult actual = train_toy(job);
  AssertionResult result = agree(actual.gradients, expected.gradients) << " (gradients)";
  if (result) result = agree(at::tensor(actual.norms), at::tensor(expected.norms)) << " (norms)";
  if (result) result = agree(actual.weights, expected.weights) << " (weights)";
  return result;
}

at::Tensor dense(const Tensors& weights, const at::Tensor& input) {
  return at::linear(input, weights[0], weights[1]).tanh();
}

ToyUnit dense_unit(int64_t width) {
  return {{{width, width}}, {{width}}};
}

at::Tensor dense_loss(const Toy& toy, const std::vector<int>& order, int64_t width, int draw) {
  at::Tensor hidden = toy.input({3, width}, draw);
  for (const int unit : order) hidden = toy.run(unit, hidden, dense);
  return hidden.square().mean();
}

}  // namespace farspan
