#include "comm/collectives.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "comm/nccl_collectives.h"

namespace farspan {
namespace {

// The routes of a hierarchical collective. Unless there are several hosts and one of them has
// several ranks, each rank is treated as its own host, which makes every route direct.
class Routes {
 public:
  explicit Routes(const Group& group) {
    for (const Group::Member& member : group.members()) host_of_.push_back(member.host);
    const auto host_count = std::ssize(std::set(host_of_.begin(), host_of_.end()));
    if (host_count == 1 || host_count == group.size())
      std::iota(host_of_.begin(), host_of_.end(), 0);
    for (int rank = 0; rank < group.size(); ++rank) hosts_[host_of_[rank]].push_back(rank);
  }

  bool hierarchical() const { return hosts_.size() < host_of_.size(); }
  const std::map<int, std::vector<int>>& hosts() const { return hosts_; }
  const std::vector<int>& local_ranks(int rank) const { return hosts_.at(host_of_[rank]); }
  bool same_host(int a, int b) const { return host_of_[a] == host_of_[b]; }

  // The rank on `host` that sends or receives `owner`'s part for the whole host.
  int relay(const std::vector<int>& host, int owner) const {
    return same_host(host.front(), owner) ? owner : host[owner % host.size()];
  }

 private:
  std::vector<int> host_of_;
  std::map<int, std::vector<int>> hosts_;  // each host's ranks
};

// Every rank knows the size of every part, so all give the same answer.
bool is_empty(const CollectiveArg& arg) {
  return arg.mine.numel() == 0 && std::ranges::all_of(arg.parts, [](const at::Tensor& part) {
           return !part.defined() || part.numel() == 0;
         });
}

// The second phase of a hierarchical all-gather: relays forward remote parts within their host.
void broadcast_within_host(const Group& group, const Routes& routes,
                           const std::vector<CollectiveArg>& args) {
  const int me = group.rank();
  std::vector<int> others = routes.local_ranks(me);
  std::erase(others, me);
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const CollectiveArg& arg : args) {
    for (int owner = 0; owner < group.size(); ++owner) {
      if (routes.same_host(me, owner)) continue;
      const at::Tensor& part = arg.parts[owner];
      const int relay = routes.relay(routes.local_ranks(me), owner);
      if (relay == me) {
        outgoing.push_back({part, {}, others});
      } else {
        incoming.push_back({part, Wire::kExact, part.scalar_type(), relay});
      }
    }
  }
  group.exchange(outgoing, incoming);
}

// The first phase of a hierarchical reduce-scatter. Afterwards, each part that this rank relays
// holds this host's sum, and the other parts are undefined.
void reduce_within_host(const Group& group, const Routes& routes,
                        std::vector<CollectiveArg>& args) {
  const int me = group.rank();
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (CollectiveArg& arg : args) {
    const bool without_own = !arg.parts[me].defined();
    const at::ScalarType dtype = arg.parts[me == 0 ? 1 : 0].scalar_type();
    for (int owner = 0; owner < group.size(); ++owner) {
      const at::Tensor part = std::exchange(arg.parts[owner], {});
      const int relay = routes.relay(routes.local_ranks(me), owner);
      if (part.defined()) outgoing.push_back({part, {}, {relay}});
      if (relay != me) continue;
      std::vector<int> senders = routes.local_ranks(me);
      if (without_own && owner == me) std::erase(senders, me);
      if (senders.empty()) continue;
      arg.parts[owner] = arg.mine.new_empty((owner == me ? arg.mine : part).sizes(), at::kFloat);
      for (const int local_rank : senders) {
        incoming.push_back(
            {arg.parts[owner], Wire::kExact, dtype, local_rank, local_rank != senders.front()});
      }
    }
  }
  group.exchange(outgoing, incoming);
}

// Two ranks simply swap their tensors. That sends as many bytes as a reduce-scatter followed by an
// all-gather, but takes one round and quantizes once.
void all_reduce_pair(const Group& pair, const std::vector<AllReduceArg>& args) {
  const int other = 1 - pair.rank();
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const auto& [values, codec] : args) {
    if (codec.wire == Wire::kExact) {
      outgoing.push_back({values, codec, {other}});
      incoming.push_back({values, codec.encoding(), at::kFloat, other, true});
    } else {
      outgoing.push_back({values, codec, {0, 1}});
      for (const int rank : {0, 1})
        incoming.push_back({values, codec.encoding(), at::kFloat, rank, rank == 1});
    }
  }
  pair.exchange(outgoing, incoming);
}

// `sizes` has each rank's byte count. For so few bytes, one direct round beats a hierarchical two.
std::vector<std::string> all_gather_bytes(const Group& group, const std::string& mine,
                                          const std::vector<int64_t>& sizes) {
  Outgoing out{at::empty({std::ssize(mine)}, at::kByte), {}, {}};
  std::copy(mine.begin(), mine.end(), static_cast<char*>(out.values.data_ptr()));
  std::vector<Incoming> incoming;
  for (int rank = 0; rank < group.size(); ++rank) {
    out.to.push_back(rank);
    incoming.push_back({at::empty({sizes[rank]}, at::kByte), Wire::kExact, at::kByte, rank});
  }
  group.cpu_group().exchange({out}, incoming);
  std::vector<std::string> all;
  all.reserve(incoming.size());
  for (const Incoming& in : incoming) {
    const auto* first = static_cast<const char*>(in.values.const_data_ptr());
    all.emplace_back(first, first + in.values.numel());
  }
  return all;
}

}  // namespace

void all_gather(const Group& group, std::vector<CollectiveArg> args) {
  std::erase_if(
      args, [&](const auto& arg) { return is_empty(arg) || try_all_gather_on_nccl(group, arg); });
  if (args.empty()) return;
  const Routes routes(group);
  const int me = group.rank();
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const CollectiveArg& arg : args) {
    const CodecSpec codec = group.size() > 1 ? arg.codec : CodecSpec{};
    const at::Tensor& own = arg.parts.at(me);
    const bool in_place = own.defined() && codec.wire == Wire::kExact &&
                          own.const_data_ptr() == arg.mine.const_data_ptr();
    const bool skip_own = !own.defined() || in_place;

    Outgoing& out = outgoing.emplace_back(Outgoing{arg.mine, codec, {}});
    for (int peer = 0; peer < group.size(); ++peer) {
      if (peer == me && skip_own) continue;
      const bool is_local = routes.same_host(me, peer);
      if (is_local || routes.relay(routes.local_ranks(peer), me) == peer) out.to.push_back(peer);
      if (is_local || routes.relay(routes.local_ranks(me), peer) == me) {
        incoming.push_back({arg.parts.at(peer), codec.encoding(), arg.mine.scalar_type(), peer});
      }
    }
  }
  group.exchange(outgoing, incoming);
  if (routes.hierarchical()) broadcast_within_host(group, routes, args);
}

void reduce_scatter(const Group& group, std::vector<CollectiveArg> args, AccumulateMode mode) {
  std::erase_if(args, [&](const auto& arg) {
    return is_empty(arg) || try_reduce_scatter_on_nccl(group, arg, mode);
  });
  if (args.empty()) return;
  const Routes routes(group);
  const int me = group.rank();
  if (routes.hierarchical()) reduce_within_host(group, routes, args);
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const CollectiveArg& arg : args) {
    at::ScalarType dtype = at::kFloat;
    for (int owner = 0; owner < group.size(); ++owner) {
      const at::Tensor& part = arg.parts.at(owner);
      if (!part.defined()) continue;
      dtype = part.scalar_type();
      outgoing.push_back({part, owner == me ? CodecSpec{} : arg.codec, {owner}});
    }
    bool add = mode == AccumulateMode::kAdd;
    for (const auto& [host, ranks] : routes.hosts()) {
      const int relay = routes.relay(ranks, me);
      if (relay == me && !arg.parts[me].defined()) continue;
      const Encoding encoding = relay == me ? Encoding() : arg.codec.encoding();
      incoming.push_back({arg.mine, encoding, dtype, relay, std::exchange(add, true)});
    }
  }
  group.exchange(outgoing, incoming);
}

void all_reduce(const Group& group, const std::vector<AllReduceArg>& args) {
  if (group.size() == 1) return;
  if (group.size() == 2 && !group.is_nccl_backed()) return all_reduce_pair(group, args);
  std::vector<CollectiveArg> scattered;
  for (const AllReduceArg& arg : args) {
    if (try_all_reduce_on_nccl(group, arg)) continue;
    // Parts end at block boundaries, so a value's scale does not depend on the number of ranks.
    const int64_t count = arg.values.numel();
    const int64_t blocks = (count + kBlockValues - 1) / kBlockValues;
    const auto part_start = [&](int rank) { return blocks * rank / group.size() * kBlockValues; };
    Tensors parts;
    parts.reserve(group.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      parts.push_back(arg.values.slice(0, part_start(rank), part_start(rank + 1)));
    }
    scattered.push_back({parts, parts[group.rank()], arg.codec});
  }
  reduce_scatter(group, scattered);
  all_gather(group, scattered);
}

std::vector<std::vector<double>> all_gather_numbers(const Group& group,
                                                    const std::vector<double>& mine) {
  const std::string bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(double));
  std::vector<std::vector<double>> all;
  for (const std::string& theirs :
       all_gather_bytes(group, bytes, std::vector<int64_t>(group.size(), std::ssize(bytes)))) {
    std::memcpy(all.emplace_back(mine.size()).data(), theirs.data(), theirs.size());
  }
  return all;
}

std::vector<std::string> all_gather_text(const Group& group, const std::string& mine) {
  std::vector<int64_t> sizes;
  for (const auto& size : all_gather_numbers(group, {static_cast<double>(mine.size())})) {
    sizes.push_back(static_cast<int64_t>(size[0]));
  }
  return all_gather_bytes(group, mine, sizes);
}

void barrier(const Group& group) {
  all_gather_numbers(group, {0});
}

std::optional<std::string> attempt_together(const Group& group, const std::function<void()>& work) {
  std::string mine;
  try {
    work();
  } catch (const Error& error) {
    mine = error.what();
  } catch (const fs::filesystem_error& error) {
    mine = fmt::format("cannot use {}: {}", error.path1().string(), error.code().message());
  }
  std::vector<std::string> failures;
  std::vector<int> ranks;
  const std::vector<std::string> all = all_gather_text(group, mine);
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[rank].empty()) continue;
    failures.push_back(all[rank]);
    ranks.push_back(rank);
  }
  if (failures.empty()) return std::nullopt;
  if (std::ranges::count(all, all[0]) == group.size()) return all[0];
  return show_by_rank(failures, ranks);
}

}  // namespace farspan
