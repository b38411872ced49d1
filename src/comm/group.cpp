#include "comm/group.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstring>
#include <span>
#include <utility>

#include "base/error.h"

namespace farspan {
namespace {

// Each tensor starts at a multiple of this in a message, so that it can be viewed as any dtype.
constexpr int64_t kMessageAlignment = 8;

int64_t payload_bytes(Wire wire, at::ScalarType dtype, int64_t count) {
  return wire == Wire::kExact ? count * static_cast<int64_t>(c10::elementSize(dtype))
                              : encoded_bytes(wire, count);
}

int64_t slot_bytes(Wire wire, at::ScalarType dtype, int64_t count) {
  const int64_t bytes = payload_bytes(wire, dtype, count);
  return (bytes + kMessageAlignment - 1) / kMessageAlignment * kMessageAlignment;
}

std::span<float> floats_of(const at::Tensor& values) {
  return {values.data_ptr<float>(), static_cast<size_t>(values.numel())};
}

void pack(const at::Tensor& values, const Coding& coding, std::span<std::byte> slot) {
  const int64_t bytes = payload_bytes(coding.wire, values.scalar_type(), values.numel());
  std::memset(slot.data() + bytes, 0, slot.size() - bytes);
  if (coding.wire == Wire::kExact) {
    std::memcpy(slot.data(), values.contiguous().const_data_ptr(), bytes);
    return;
  }
  const at::Tensor plain = values.to(at::kFloat).contiguous();
  encode(coding.wire, floats_of(plain), slot.data());
  if (coding.tally) coding.tally->add(sample_error(coding.wire, floats_of(plain), slot.data()));
}

void unpack(std::byte* slot, const Incoming& in) {
  const bool floats = in.wire != Wire::kExact || in.sent_as == at::kFloat;
  if (floats && in.values.scalar_type() == at::kFloat && in.values.is_contiguous()) {
    (in.add ? decode_add : decode)(in.wire, slot, floats_of(in.values));
    return;
  }
  at::Tensor arrived;
  if (in.wire == Wire::kExact) {
    arrived = at::from_blob(slot, in.values.sizes(), in.sent_as);
  } else {
    arrived = at::empty(in.values.sizes(), at::kFloat);
    decode(in.wire, slot, floats_of(arrived));
  }
  if (in.add) {
    in.values.add_(arrived);
  } else {
    in.values.copy_(arrived);
  }
}

// One buffer with a run of bytes for each rank: the others in rank order, as all-to-all wants
// them, then this rank's own.
class Messages {
 public:
  Messages(std::vector<int64_t> sizes, int own) : sizes_(std::move(sizes)), next_(sizes_.size()) {
    const int64_t own_bytes = std::exchange(sizes_[own], 0);
    for (size_t rank = 0; rank < sizes_.size(); ++rank) {
      next_[rank] = remote_bytes_;
      remote_bytes_ += sizes_[rank];
    }
    next_[own] = own_start_ = remote_bytes_;
    bytes_ = at::empty({remote_bytes_ + own_bytes}, at::kByte);
  }

  std::span<std::byte> take(int rank, int64_t count) {
    std::byte* start = static_cast<std::byte*>(bytes_.data_ptr()) + next_[rank];
    next_[rank] += count;
    return {start, static_cast<size_t>(count)};
  }
  void rewind_own(int own) { next_[own] = own_start_; }

  at::Tensor remote() const { return bytes_.narrow(0, 0, remote_bytes_); }
  std::vector<int64_t>& sizes() { return sizes_; }

 private:
  std::vector<int64_t> sizes_;
  std::vector<int64_t> next_;
  int64_t remote_bytes_ = 0;
  int64_t own_start_ = 0;
  at::Tensor bytes_;
};

// Gloo sends only once the receiver has said that it is ready, and says so on the connection that
// carries the data. Its all-to-all posts the send first, so a rank that comes late has its "ready"
// queued behind its own data, and the two directions take turns. Receiving first keeps both full.
void receive_then_send(c10d::Backend& backend, Messages& out, Messages& in) {
  std::vector<c10::intrusive_ptr<c10d::Work>> transfers;
  for (Messages* messages : {&in, &out}) {
    const Tensors parts = messages->remote().split_with_sizes(messages->sizes());
    for (int offset = 1; offset < backend.getSize(); ++offset) {
      const int peer = (backend.getRank() + offset) % backend.getSize();
      Tensors part{parts[peer]};
      if (part[0].numel() == 0) continue;
      transfers.push_back(messages == &in ? backend.recv(part, peer, 0)
                                          : backend.send(part, peer, 0));
    }
  }
  for (const auto& transfer : transfers) transfer->wait();
}

void all_to_all(c10d::Backend& backend, Messages& out, Messages& in, Meter& meter) {
  at::Tensor sent = out.remote();
  at::Tensor received = in.remote();
  try {
    const Activity::Waiting waiting(*meter.activity);
    if (backend.getBackendName() == "gloo") {
      receive_then_send(backend, out, in);
    } else {
      backend.alltoall_base(received, sent, in.sizes(), out.sizes())->wait();
    }
  } catch (const c10::Error& error) {
    throw TransferError("a transfer failed: {}", error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw TransferError("a transfer failed: {}", error.what());
  }
  meter.sent_bytes += sent.numel();
}

}  // namespace

struct Group::State {
  c10::intrusive_ptr<c10d::Backend> backend;
  std::vector<Member> members;
  std::shared_ptr<Meter> meter;
};

Group::Group(std::shared_ptr<Meter> meter, int job_rank)
    : state_(std::make_shared<State>(State{{}, {{job_rank, 0}}, std::move(meter)})) {}

Group::Group(const c10::intrusive_ptr<c10d::Backend>& backend, std::vector<Member> members,
             std::shared_ptr<Meter> meter)
    : state_(std::make_shared<State>(State{backend, std::move(members), std::move(meter)})) {
  if (backend->getSize() != size()) {
    throw Error("a group of {} ranks was given a backend of {}", size(), backend->getSize());
  }
}

int Group::rank() const {
  return state_->backend ? state_->backend->getRank() : 0;
}

int Group::size() const {
  return static_cast<int>(state_->members.size());
}

const std::vector<Group::Member>& Group::members() const {
  return state_->members;
}

const std::shared_ptr<Meter>& Group::meter() const {
  return state_->meter;
}

Group Group::with_meter(std::shared_ptr<Meter> meter) const {
  return {state_->backend, state_->members, std::move(meter)};
}

void Group::exchange(const std::vector<Outgoing>& outgoing,
                     const std::vector<Incoming>& incoming) const {
  const c10::NoGradGuard no_grad;
  const int me = rank();
  const auto bytes_out = [](const Outgoing& out) {
    return slot_bytes(out.coding.wire, out.values.scalar_type(), out.values.numel());
  };
  const auto bytes_in = [](const Incoming& in) {
    return slot_bytes(in.wire, in.sent_as, in.values.numel());
  };

  std::vector<int64_t> sizes_out(size());
  std::vector<int64_t> sizes_in(size());
  for (const Outgoing& out : outgoing) {
    for (const int peer : out.to) {
      sizes_out.at(peer) += bytes_out(out);
      if (peer != me && out.coding.tally) out.coding.tally->sent_bytes += bytes_out(out);
      if (peer != me && out.coding.wire != Wire::kExact) {
        state_->meter->saved_bytes += static_cast<int64_t>(out.values.nbytes()) - bytes_out(out);
      }
    }
  }
  for (const Incoming& in : incoming) sizes_in.at(in.from) += bytes_in(in);
  if (sizes_out[me] != sizes_in[me]) {
    throw Error("a rank sends itself {} bytes and expects {}", sizes_out[me], sizes_in[me]);
  }
  sizes_in[me] = 0;
  Messages sent(std::move(sizes_out), me);
  Messages received(std::move(sizes_in), me);

  for (const Outgoing& out : outgoing) {
    if (out.to.empty() || out.values.numel() == 0) continue;
    const std::span<std::byte> first = sent.take(out.to.front(), bytes_out(out));
    pack(out.values, out.coding, first);
    for (const int peer : std::span(out.to).subspan(1)) {
      std::memcpy(sent.take(peer, bytes_out(out)).data(), first.data(), first.size());
    }
  }
  if (size() > 1) all_to_all(*state_->backend, sent, received, *state_->meter);
  sent.rewind_own(me);
  for (const Incoming& in : incoming) {
    if (in.values.numel() == 0) continue;
    unpack((in.from == me ? sent : received).take(in.from, bytes_in(in)).data(), in);
  }
}

at::Tensor as_received(const at::Tensor& values, Wire wire) {
  if (wire == Wire::kExact) return values;
  const at::Tensor result = at::empty(values.sizes(), values.options());
  Group().exchange({{values, {wire}, {0}}}, {{result, wire}});
  return result;
}

}  // namespace farspan
