#include "sites/link_gateway.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <span>
#include <utility>

#include "comm/packing.h"
#include "comm/worker.h"
#include "parallel/piece.h"

namespace farspan {
namespace {

// What the gateway's worker does. A message is the hop's tensors in order, each encoded alone.
struct Relay {
  Peer peer;
  HopFormat format;
  Gateway::Ends ends;

  MessageKind kind() const {
    return ends.backward ? MessageKind::kGradient : MessageKind::kActivation;
  }

  Channel& channel(const MicroBatchRoute& route, int tp_rank) const {
    return *ends.channels[route.replica * ends.tp + tp_rank];
  }

  int64_t bytes_of(size_t tensor, int64_t tokens) const {
    return payload_bytes(format.codec_of(tensor).encoding(), at::kFloat,
                         {tokens, ends.tensors[tensor].features});
  }

  void send(std::span<PendingReceive> from_ranks) const {
    std::vector<Tensors> shards(ends.tensors.size());
    for (PendingReceive& pending : from_ranks) {
      const Received received = pending.get();
      const Tensors& tensors = received.open();
      for (size_t i = 0; i < shards.size(); ++i) shards[i].push_back(tensors[i]);
    }
    const Trace::Span span = peer.context().span(Trace::kCodec, "encode for the other site");
    std::string message;
    for (size_t i = 0; i < shards.size(); ++i) {
      const CodecSpec codec = format.codec_of(i);
      const at::Tensor whole = at::cat(shards[i]).to(at::kFloat);
      const at::Tensor bytes = whole.new_empty({bytes_of(i, whole.size(0))}, at::kByte);
      pack(whole, codec, bytes);
      if (codec.stats) codec.stats->sent_bytes += bytes.numel();
      peer.context().counters().saved_bytes += whole.nbytes() - bytes.nbytes();
      const at::Tensor staged = download(bytes);
      message.append(static_cast<const char*>(staged.const_data_ptr()), staged.nbytes());
    }
    peer.send(kind(), message);
  }

  void receive(const MicroBatchRoute& route) const {
    int64_t total = 0;
    for (size_t i = 0; i < ends.tensors.size(); ++i) total += bytes_of(i, route.tokens);
    std::optional<std::string> message = peer.try_receive(kind(), total);

    const c10::Device device = peer.context().device();
    const Trace::Span span = peer.context().span(Trace::kCodec, "decode from the other site");
    std::vector<Tensors> by_rank(ends.tp);
    int64_t offset = 0;
    for (size_t i = 0; i < ends.tensors.size(); ++i) {
      const auto [features, dtype, is_exact] = ends.tensors[i];
      const CodecSpec codec = format.codec_of(i);
      // It stays zero if nothing came; see Note [Lost peer].
      const at::Tensor whole =
          at::zeros({route.tokens, features}, at::dtype(at::kFloat).device(device));
      const int64_t count = bytes_of(i, route.tokens);
      if (message) {
        const at::Tensor bytes = at::from_blob(message->data() + offset, {count}, at::kByte);
        unpack(upload(offset % 8 == 0 ? bytes : bytes.clone(), device), {whole, codec.encoding()});
      }
      offset += count;
      for (int tp_rank = 0; tp_rank < ends.tp; ++tp_rank) {
        const Interval part = even_part(route.tokens, ends.tp, tp_rank);
        by_rank[tp_rank].push_back(whole.narrow(0, part.start, part.length).to(dtype));
      }
    }
    for (int tp_rank = 0; tp_rank < ends.tp; ++tp_rank)
      channel(route, tp_rank).send(std::move(by_rank[tp_rank]));
  }
};

class LinkGateway final : public Gateway {
 public:
  explicit LinkGateway(Relay relay)
      : relay_(std::make_shared<const Relay>(std::move(relay))),
        worker_(relay_->peer.context().background()) {}

  void start(const std::vector<MicroBatchRoute>& routes) override {
    if (!relay_->ends.outbound) {
      work_ = worker_.submit("receive", [relay = relay_, routes] {
        for (const MicroBatchRoute& route : routes) relay->receive(route);
      });
      return;
    }
    const int tp = relay_->ends.tp;
    const auto pending = std::make_shared<std::vector<PendingReceive>>();
    for (const MicroBatchRoute& route : routes) {
      for (int tp_rank = 0; tp_rank < tp; ++tp_rank) {
        pending->push_back(
            relay_->channel(route, tp_rank).expect(even_part(route.tokens, tp, tp_rank).length));
      }
    }
    work_ = worker_.submit("send", [relay = relay_, pending, tp] {
      for (size_t first = 0; first < pending->size(); first += tp)
        relay->send(std::span(*pending).subspan(first, tp));
    });
  }

  void finish() override {
    work_.wait();
    for (const std::shared_ptr<Channel>& channel : relay_->ends.channels) channel->flush();
  }

 private:
  std::shared_ptr<const Relay> relay_;
  Work work_;
  CommWorker worker_;
};

}  // namespace

std::unique_ptr<Gateway> make_link_gateway(const Peer& peer, const CodecSpec& codec,
                                           Gateway::Ends ends) {
  HopFormat format{ends.tensors, codec};
  return std::make_unique<LinkGateway>(Relay{peer, std::move(format), std::move(ends)});
}

}  // namespace farspan
