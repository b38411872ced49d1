#include "comm/group.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "comm/lane.h"
#include "comm/packing.h"

namespace farspan {
namespace {

// Each tensor starts at a multiple of this in a message, so that it can be viewed as any dtype.
constexpr int64_t kMessageAlignment = 8;

int64_t slot_bytes(int64_t payload) {
  return (payload + kMessageAlignment - 1) / kMessageAlignment * kMessageAlignment;
}

int64_t payload_of(const Outgoing& out) {
  return payload_bytes(out.codec.encoding(), out.values.scalar_type(), out.values.sizes());
}

int64_t payload_of(const Incoming& in) {
  return payload_bytes(in.encoding, in.sent_as, in.values.sizes());
}

// One buffer with a run of bytes for each rank: the others in rank order, as all-to-all wants
// them, then this rank's own.
class Messages {
 public:
  Messages(std::vector<int64_t> sizes, int own, c10::Device device)
      : sizes_(std::move(sizes)), next_(sizes_.size()) {
    const int64_t own_bytes = std::exchange(sizes_[own], 0);
    for (size_t rank = 0; rank < sizes_.size(); ++rank) {
      next_[rank] = remote_bytes_;
      remote_bytes_ += sizes_[rank];
    }
    next_[own] = own_start_ = remote_bytes_;
    bytes_ = at::empty({remote_bytes_ + own_bytes}, at::dtype(at::kByte).device(device));
  }

  // The next tensor's bytes. The padding after them is cleared, so that no stray memory is sent.
  at::Tensor take(int rank, int64_t payload, bool writing) {
    const int64_t slot = slot_bytes(payload);
    const int64_t start = std::exchange(next_[rank], next_[rank] + slot);
    if (writing && slot > payload) bytes_.narrow(0, start + payload, slot - payload).zero_();
    return bytes_.narrow(0, start, payload);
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
void receive_then_send(c10d::Backend& backend, const Tensors& sent, const Tensors& received) {
  Lane& lane = Lane::current();
  std::vector<c10::intrusive_ptr<c10d::Work>> transfers;
  for (const Tensors* parts : {&received, &sent}) {
    for (int offset = 1; offset < backend.getSize(); ++offset) {
      const int peer = (backend.getRank() + offset) % backend.getSize();
      Tensors part{(*parts)[peer]};
      if (part[0].numel() == 0) continue;
      transfers.push_back(parts == &received ? backend.recv(part, peer, lane.tag())
                                             : backend.send(part, peer, lane.tag()));
    }
  }
  lane.pass_turn();
  for (const auto& transfer : transfers) transfer->wait();
}

bool is_gloo(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return backend && backend->getBackendName() == "gloo";
}

// PyTorch's are called nccl, nccl2 and nccl-lazy.
bool is_nccl(const c10::intrusive_ptr<c10d::Backend>& backend) {
  return backend && backend->getBackendName().starts_with("nccl");
}

void transfer(const RankContext& context, int64_t sent_bytes, const std::function<void()>& move) {
  try {
    const Activity::Waiting waiting = context.waiting();
    move();
  } catch (const c10::Error& error) {
    throw TransferError("a transfer failed: {}", error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw TransferError("a transfer failed: {}", error.what());
  }
  context.counters().sent_bytes += sent_bytes;
}

// NCCL carries only what is on a GPU, and the other backends only what is on the host.
void all_to_all(const c10::intrusive_ptr<c10d::Backend>& backend, Messages& out, Messages& in,
                const RankContext& context) {
  const c10::Device carrier = is_nccl(backend) ? context.device() : c10::kCPU;
  const at::Tensor arrived = in.remote();
  at::Tensor sent = carrier.is_cpu() ? download(out.remote()) : upload(out.remote(), carrier);
  at::Tensor received = arrived;
  if (arrived.device() != carrier) {
    received = carrier.is_cpu() ? staging_bytes(arrived.numel(), arrived.device())
                                : sent.new_empty(arrived.sizes());
  }
  transfer(context, sent.numel(), [&] {
    if (is_gloo(backend)) {
      receive_then_send(*backend, sent.split_with_sizes(out.sizes()),
                        received.split_with_sizes(in.sizes()));
    } else {
      backend->alltoall_base(received, sent, in.sizes(), out.sizes())->wait();
    }
  });
  if (!received.is_same(arrived)) arrived.copy_(received, /*non_blocking=*/!arrived.is_cpu());
}

// Messages are packed on a GPU if any of the tensors is there.
c10::Device device_of(const std::vector<Outgoing>& outgoing,
                      const std::vector<Incoming>& incoming) {
  for (const Outgoing& out : outgoing) {
    if (!out.values.is_cpu()) return out.values.device();
  }
  for (const Incoming& in : incoming) {
    if (!in.values.is_cpu()) return in.values.device();
  }
  return c10::kCPU;
}

void pack_all(const std::vector<Outgoing>& outgoing, Messages& sent) {
  for (const Outgoing& out : outgoing) {
    if (out.to.empty() || out.values.numel() == 0) continue;
    const auto slot_for = [&](int peer) { return sent.take(peer, payload_of(out), true); };
    const at::Tensor first = slot_for(out.to.front());
    pack(out.values, out.codec, first);
    for (const int peer : std::span(out.to).subspan(1)) pack(first, {}, slot_for(peer));
  }
}

}  // namespace

struct Group::State {
  c10::intrusive_ptr<c10d::Backend> backend;
  std::vector<Member> members;
  RankContext context;
  c10::intrusive_ptr<c10d::Backend> host_backend;
};

Group::Group(RankContext context, int world_rank)
    : state_(std::make_shared<State>(State{{}, {{world_rank, 0}}, std::move(context)})) {}

Group::Group(const c10::intrusive_ptr<c10d::Backend>& backend, std::vector<Member> members,
             RankContext context)
    : state_(std::make_shared<State>(State{backend, std::move(members), std::move(context)})) {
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

int Group::ranks_on_own_host() const {
  return static_cast<int>(std::ranges::count(members(), members()[rank()].host, &Member::host));
}

const RankContext& Group::context() const {
  return state_->context;
}

Group Group::with_context(RankContext context) const {
  return {state_->backend, state_->members, std::move(context)};
}

Group Group::with_nccl(const c10::intrusive_ptr<c10d::Backend>& nccl) const {
  Group group = *this;
  group.state_ =
      std::make_shared<State>(State{nccl, state_->members, state_->context, state_->backend});
  return group;
}

Group Group::cpu_group() const {
  return state_->host_backend ? Group(state_->host_backend, state_->members, state_->context)
                              : *this;
}

bool Group::allows_lanes() const {
  return size() == 1 || is_gloo(state_->backend);
}

bool Group::is_nccl_backed() const {
  return is_nccl(state_->backend);
}

void Group::nccl_all_gather(at::Tensor whole, at::Tensor mine) const {
  transfer(state_->context, (size() - 1) * static_cast<int64_t>(mine.nbytes()),
           [&] { state_->backend->_allgather_base(whole, mine)->wait(); });
}

void Group::nccl_reduce_scatter(at::Tensor mine, at::Tensor whole) const {
  transfer(state_->context, (size() - 1) * static_cast<int64_t>(mine.nbytes()),
           [&] { state_->backend->_reduce_scatter_base(mine, whole)->wait(); });
}

void Group::nccl_all_reduce(const at::Tensor& values) const {
  Tensors tensors{values};
  transfer(state_->context, 2 * (size() - 1) * static_cast<int64_t>(values.nbytes()) / size(),
           [&] { state_->backend->allreduce(tensors)->wait(); });
}

void Group::exchange(const std::vector<Outgoing>& outgoing,
                     const std::vector<Incoming>& incoming) const {
  const c10::NoGradGuard no_grad;
  const int me = rank();
  std::vector<int64_t> sizes_out(size());
  std::vector<int64_t> sizes_in(size());
  for (const Outgoing& out : outgoing) {
    const int64_t bytes = slot_bytes(payload_of(out));
    for (const int peer : out.to) {
      sizes_out.at(peer) += bytes;
      if (peer != me && out.codec.stats) out.codec.stats->sent_bytes += bytes;
      if (peer != me && out.codec.wire != Wire::kExact) {
        state_->context.counters().saved_bytes += static_cast<int64_t>(out.values.nbytes()) - bytes;
      }
    }
  }
  for (const Incoming& in : incoming) sizes_in.at(in.from) += slot_bytes(payload_of(in));
  if (sizes_out[me] != sizes_in[me]) {
    throw Error("a rank sends itself {} bytes and expects {}", sizes_out[me], sizes_in[me]);
  }
  sizes_in[me] = 0;
  const c10::Device device = device_of(outgoing, incoming);
  Messages sent(std::move(sizes_out), me, device);
  Messages received(std::move(sizes_in), me, device);
  const RankContext& context = state_->context;
  {
    const Trace::Span span = context.span(Trace::kCodec, "encode");
    pack_all(outgoing, sent);
  }
  if (size() > 1) all_to_all(state_->backend, sent, received, context);

  const Trace::Span span = context.span(Trace::kCodec, "decode");
  sent.rewind_own(me);
  for (const Incoming& in : incoming) {
    if (in.values.numel() == 0) continue;
    unpack((in.from == me ? sent : received).take(in.from, payload_of(in), false), in);
  }
}

at::Tensor as_received(const at::Tensor& values, Encoding encoding) {
  if (encoding.wire == Wire::kExact) return values;
  const at::Tensor result = at::empty(values.sizes(), values.options());
  const CodecSpec codec{.wire = encoding.wire, .by_token = encoding.by_token};
  Group().exchange({{values, codec, {0}}}, {{result, encoding}});
  return result;
}

}  // namespace farspan
