#include "frontends/module/communicator.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"
#include "comm/collectives.h"
#include "net/host.h"
#include "ops/kernel_check.h"

namespace farspan {
namespace {

Group group_on(const Communicator::Backend& backend, const Communicator::Backend& host_backend,
               const RankContext& context) {
  if (!context.device().is_cpu()) check_kernels(context.device());
  std::vector<Group::Member> members;
  members.reserve(backend->getSize());
  for (int rank = 0; rank < backend->getSize(); ++rank) members.push_back({rank, rank});
  const auto make = [&] {
    return host_backend ? Group(host_backend, members, context).with_nccl(backend)
                        : Group(backend, members, context);
  };
  const std::vector<int> hosts = number_hosts(all_gather_text(make(), host_identity()));
  for (Group::Member& member : members) member.host = hosts[member.world_rank];
  return make();
}

std::string describe(const at::Tensor& values, size_t first_dimension = 0) {
  return fmt::format("{} of {}", values.sizes().slice(first_dimension).vec(),
                     c10::toString(values.scalar_type()));
}

void check_summable(const at::Tensor& values) {
  const at::ScalarType dtype = values.scalar_type();
  if (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf) return;
  throw InputError(
      "a tensor of {} cannot be coded or summed in fp32; give float32, bfloat16 or float16",
      c10::toString(dtype));
}

void check_has_rows(const at::Tensor& values) {
  if (values.dim() == 0)
    throw InputError("a tensor with no dimension has no rows to gather or scatter");
}

// Sums in fp32, and only then divides and rounds.
void sum_in_place(const Group& group, const Tensors& tensors, const std::vector<Wire>& wires,
                  int divisor) {
  std::vector<AllReduceArg> args;
  args.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    args.push_back({tensors[i].to(at::kFloat).contiguous().view(-1), {wires[i]}});
  }
  all_reduce(group, args);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (divisor != 1) args[i].values.div_(divisor);
    if (!tensors[i].is_alias_of(args[i].values))
      tensors[i].copy_(args[i].values.view_as(tensors[i]));
  }
}

}  // namespace

Communicator::Communicator(c10::Device device) : context_(device), group_(context_) {}

Communicator::Communicator(const Backend& backend, c10::Device device, const Backend& host_backend)
    : context_(device), group_(group_on(backend, host_backend, context_)) {}

void Communicator::check_device(const at::Tensor& values) const {
  if (values.device() == context_.device()) return;
  throw InputError("a tensor is on {}, but its group was made for {}", values.device().str(),
                   context_.device().str());
}

const Group& Communicator::idle() const {
  if (size() > 1) worker_->submit("wait for earlier transfers", [] {}).wait();
  return group_;
}

TensorParallelGroup& Communicator::tensor_parallel(Wire wire) {
  return tensor_parallel_
      .try_emplace(
          wire, Mesh{.context = context_, .world = group_, .worker = worker_},
          TensorParallelSpec{.activations = {.wire = wire, .by_token = true},
                             .round_tokens = work_sizes(group_.is_nccl_backed()).round_tokens})
      .first->second;
}

void Communicator::agree(const std::string& what, const std::string& text) const {
  const auto all = all_gather_numbers(idle(), {static_cast<double>(hash_text(text) >> 11)});
  if (std::ranges::count(all, all[0]) == size()) return;
  throw InputError("the ranks differ in {} ({})", what,
                   show_by_rank(all_gather_text(group_, text)));
}

void Communicator::refuse_together(const std::string& problem) const {
  const auto failure = attempt_together(idle(), [&] {
    if (!problem.empty()) throw Error("{}", problem);
  });
  if (failure) throw InputError("{}", *failure);
}

void Communicator::broadcast(const Tensors& tensors) const {
  std::vector<int> others(size() - 1);
  std::iota(others.begin(), others.end(), 1);
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const at::Tensor& values : tensors) {
    if (rank() == 0) {
      outgoing.push_back({values, {}, others});
    } else {
      // With a version counter of its own: a graph that has saved a buffer stays valid.
      incoming.push_back({values.variable_data(), Wire::kExact, values.scalar_type(), 0});
    }
  }
  if (!tensors.empty()) idle().exchange(outgoing, incoming);
}

void Communicator::all_reduce(const at::Tensor& values, Wire wire) const {
  const c10::NoGradGuard no_grad;
  check_summable(values);
  agree("the all_reduce", fmt::format("{} as {}", describe(values), wire_name(wire)));
  sum_in_place(group_, {values}, {wire}, 1);
}

std::vector<int64_t> Communicator::rows_by_rank(const at::Tensor& rows) const {
  check_has_rows(rows);
  const std::string rest = describe(rows, 1);
  const auto all = all_gather_numbers(
      idle(), {static_cast<double>(rows.size(0)), static_cast<double>(hash_text(rest) >> 11)});
  std::vector<int64_t> counts;
  for (const std::vector<double>& theirs : all) {
    if (theirs[1] != all[0][1]) agree("the other sizes of what they gather", rest);
    counts.push_back(static_cast<int64_t>(theirs[0]));
  }
  return counts;
}

at::Tensor Communicator::all_gather(const at::Tensor& rows, Wire wire) const {
  const c10::NoGradGuard no_grad;
  if (wire != Wire::kExact) check_summable(rows);
  agree("the wire of the all_gather", std::string(wire_name(wire)));
  const std::vector<int64_t> counts = rows_by_rank(rows);
  Shape shape = rows.sizes().vec();
  shape[0] = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  at::Tensor whole = rows.new_empty(shape);
  farspan::all_gather(group_, {{whole.split_with_sizes(counts), rows, {wire}}});
  return whole;
}

at::Tensor Communicator::reduce_scatter(const at::Tensor& values, Wire wire) const {
  const c10::NoGradGuard no_grad;
  check_summable(values);
  check_has_rows(values);
  agree("the reduce_scatter", fmt::format("{} as {}", describe(values), wire_name(wire)));
  const Tensors parts = values.tensor_split(size());
  const at::Tensor sum = values.new_empty(parts[rank()].sizes(), at::kFloat);
  farspan::reduce_scatter(group_, {{parts, sum, {wire}}});
  return sum.to(values.scalar_type());
}

void Communicator::start_mean(Tensors gradients, Wire wire,
                              std::function<void(const std::string&)> done) const {
  std::vector<Wire> wires;
  for (const at::Tensor& gradient : gradients) {
    check_summable(gradient);
    wires.push_back(gradient.dim() >= 2 ? wire : Wire::kExact);
  }
  auto job = [group = group_, gradients = std::move(gradients), wires, done = std::move(done)] {
    std::string failure;
    for (const at::Tensor& gradient : gradients) record_stream(gradient);
    try {
      sum_in_place(group, gradients, wires, group.size());
    } catch (const std::exception& error) {
      failure = error.what();
    }
    done(failure);
  };
  std::ignore = worker_->submit("average a bucket", std::move(job));
}

}  // namespace farspan
