#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "frontends/api/access.h"

namespace farspan::inline v1 {

Group::Group(c10::Device device) : communicator_(std::make_shared<Communicator>(device)) {}

Group::Group(const c10::intrusive_ptr<c10d::Backend>& backend, c10::Device device)
    : Group(backend, device, nullptr) {}

Group::Group(const c10::intrusive_ptr<c10d::Backend>& nccl, c10::Device device,
             const c10::intrusive_ptr<c10d::Backend>& host)
    : communicator_(std::make_shared<Communicator>(nccl, device, host)) {}

int Group::rank() const {
  return communicator_->rank();
}

int Group::size() const {
  return communicator_->size();
}

void all_reduce(const Group& group, const at::Tensor& values, const std::string& wire) {
  Access::communicator(group)->all_reduce(values, wire_for(wire, TensorKind::kGradients));
}

at::Tensor all_gather(const Group& group, const at::Tensor& rows, const std::string& wire) {
  return Access::communicator(group)->all_gather(rows, wire_for(wire, TensorKind::kWeights));
}

at::Tensor reduce_scatter(const Group& group, const at::Tensor& values, const std::string& wire) {
  return Access::communicator(group)->reduce_scatter(values,
                                                     wire_for(wire, TensorKind::kGradients));
}

}  // namespace farspan::inline v1
