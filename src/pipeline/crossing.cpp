#include "pipeline/crossing.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <span>
#include <utility>

#include "plan/piece.h"

namespace farspan {

struct Crossing::Route {
  Sites sites;
  Message kind;
  std::vector<std::shared_ptr<Channel>> channels;
  int tp;
  HiddenFormat format;

  Channel& channel(const Freight& freight, int place) const {
    return *channels[freight.replica * tp + place];
  }

  void send(std::span<ExpectedDelivery> shards) const {
    Tensors parts;
    for (ExpectedDelivery& shard : shards) parts.push_back(shard.get().values);
    const at::Tensor whole = at::cat(parts).to(at::kFloat);
    const std::span<const float> values(whole.const_data_ptr<float>(), whole.numel());
    const Wire wire = format.coding.wire;
    std::string payload(encoded_bytes(wire, whole.numel()), '\0');
    auto* bytes = reinterpret_cast<std::byte*>(payload.data());
    encode(wire, values, bytes);
    if (format.coding.tally) {
      format.coding.tally->sent_bytes += std::ssize(payload);
      if (wire != Wire::kExact) format.coding.tally->add(sample_error(wire, values, bytes));
    }
    sites.ranks().meter()->saved_bytes += whole.nbytes() - payload.size();
    sites.send(kind, payload);
  }

  void receive(const Freight& freight) const {
    const Wire wire = format.coding.wire;
    const int64_t count = freight.tokens * format.width;
    const std::optional<std::string> payload = sites.receive(kind, encoded_bytes(wire, count));
    // Zeros if nothing came; see Note [Lost peer].
    const at::Tensor whole = at::zeros({freight.tokens, format.width}, at::kFloat);
    if (payload) {
      decode(wire, reinterpret_cast<const std::byte*>(payload->data()),
             {whole.data_ptr<float>(), static_cast<size_t>(count)});
    }
    for (int place = 0; place < tp; ++place) {
      const Interval rows = even_part(freight.tokens, tp, place);
      channel(freight, place).send(whole.narrow(0, rows.start, rows.length).to(format.dtype));
    }
  }
};

Crossing::Crossing(const Sites& sites, Message kind, bool outbound,
                   std::vector<std::shared_ptr<Channel>> channels, int tp, HiddenFormat format)
    : route_(
          std::make_shared<Route>(Route{sites, kind, std::move(channels), tp, std::move(format)})),
      outbound_(outbound),
      lane_(std::make_shared<Meter>()) {}

Message Crossing::kind() const {
  return route_->kind;
}

void Crossing::start(const std::vector<Freight>& freight) {
  if (!outbound_) {
    pending_ = lane_.submit("receive", [route = route_, freight] {
      for (const Freight& next : freight) route->receive(next);
    });
    return;
  }
  const auto shards = std::make_shared<std::vector<ExpectedDelivery>>();
  for (const Freight& next : freight) {
    for (int place = 0; place < route_->tp; ++place) {
      const int64_t tokens = even_part(next.tokens, route_->tp, place).length;
      shards->push_back(route_->channel(next, place).expect(tokens));
    }
  }
  pending_ = lane_.submit("send", [route = route_, shards] {
    for (size_t first = 0; first < shards->size(); first += route->tp) {
      route->send(std::span(*shards).subspan(first, route->tp));
    }
  });
}

void Crossing::finish() {
  pending_.wait();
  for (const std::shared_ptr<Channel>& channel : route_->channels) channel->flush();
}

}  // namespace farspan
