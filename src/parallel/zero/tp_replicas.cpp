#include "parallel/zero/tp_replicas.h"

namespace farspan {

void all_reduce_tp_replicated(const Mesh& mesh, const std::vector<Slice>& slices) {
  if (mesh.tp.size() == 1) return;
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const Slice& slice : slices) {
    const RankSpan tp_replicas = slice.piece.tp_replicas;
    if (tp_replicas.count == 1 || !slice.gradient.defined()) continue;
    for (const at::Tensor& values : {slice.gradient.tensor(), slice.uses}) {
      Outgoing& out = outgoing.emplace_back(Outgoing{values, {}, {}});
      for (int rank = tp_replicas.first; rank < tp_replicas.first + tp_replicas.count; ++rank) {
        out.to.push_back(rank);
        incoming.push_back({values, Wire::kExact, at::kFloat, rank, rank > tp_replicas.first});
      }
    }
  }
  const RankContext& context = mesh.context;
  context.enter("sum the gradients of replicated weights");
  const StallTimer stall(context);
  mesh.tp.exchange(outgoing, incoming);
}

}  // namespace farspan
