#include "sites/star/member.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/hash.h"
#include "comm/collectives.h"
#include "sites/star/uplink.h"

namespace farspan::star {
namespace {

// What both ways to synchronise do alike.
class Member : public Synchronizer {
 public:
  Member(const Membership& membership, ShardedModel& model, std::shared_ptr<WireStats> stats)
      : last_step_(membership.last_step),
        model_(model),
        uplink_(membership.peer, membership.terms, model, std::move(stats),
                membership.stop_signal) {}

  Entry join(const std::vector<StatePart>& state) override {
    const StartMessage start = uplink_.start(state);
    if (start.step > last_step_)
      throw PeerLost("the coordinator is at step {}, past its last one", start.step);
    for (const Slice& slice : slices()) {
      if (slice.copy.defined()) slice.copy.copy_(slice.master.decoded());
    }
    step_ = start.step;
    return {{.step = start.step, .updates = start.updates}, start.samples};
  }

 protected:
  const std::vector<Slice>& slices() const { return uplink_.transfer().slices(); }
  const FragmentPlan& plan() const { return uplink_.transfer().plan(); }

  double sum_over_ranks(double mine) const {
    double sum = 0;
    for (const std::vector<double>& theirs : all_gather_numbers(model_.mesh().world, {mine}))
      sum += theirs[0];
    return sum;
  }

  // Sites with unlike devices or formats round differently, so all end with the coordinator's bits.
  void take_final_weights() {
    uplink_.receive_state(uplink_.transfer().values(&Slice::master));
    model_.on_masters_changed();
  }

  int64_t last_step_;
  ShardedModel& model_;
  Uplink uplink_;
  int64_t step_ = 0;  // at which the last round ended
};

// Every step is a round. A site sends the gradient of its own mean loss, which the coordinator
// weights by the site's share of the step's tokens. A site can therefore drop out after backward
// has begun. Every site then applies the same sum with an optimizer of its own.
class EveryStep final : public Member {
 public:
  EveryStep(const Membership& membership, ShardedModel& model, std::shared_ptr<WireStats> stats)
      : Member(membership, model, std::move(stats)),
        gradients_(std::make_shared<SliceValues>(uplink_.transfer().values(&Slice::gradient))) {
    model.observe_reductions(std::bind_front(&EveryStep::on_reduction, this));
  }

  void begin_step(int64_t samples, int64_t tokens) override {
    samples_ = samples;
    next_fragment_ = 0;
    reductions_.assign(plan().tensors.size(), Work());
    for (const Slice& slice : slices()) reductions_[uplink_.transfer().tensor_of(slice)].reset();
    uplink_.announce({tokens});
  }

  std::optional<Pooled> pool_gradients(double loss) override {
    std::ranges::fill(reductions_, Work());
    send_finished_fragments();
    uplink_.report({sum_over_ranks(loss), samples_, used_tensors()});
    const Verdict verdict = uplink_.await_verdict(++step_);
    uplink_.take_sum(verdict, [&](size_t index, const at::Tensor& sum) {
      const Slice& slice = slices()[index];
      store(slice.gradient, sum);
      slice.uses.fill_(verdict.used[uplink_.transfer().tensor_of(slice)] ? 1 : 0);
    });
    return Pooled{verdict.norm, verdict.is_applied || !std::isfinite(verdict.norm)};
  }

  int64_t end_step(int64_t step) override {
    if (step == last_step_) take_final_weights();
    return step;
  }

 private:
  void on_reduction(const std::vector<Slice>& reduced, const Work& work) {
    for (const Slice& slice : reduced) {
      // Tensor-parallel copies of a piece are added up only after backward.
      if (slice.piece.tp_replicas.count == 1)
        reductions_[uplink_.transfer().tensor_of(slice)] = work;
    }
    send_finished_fragments();
  }

  void send_finished_fragments() {
    for (; next_fragment_ < plan().fragments.size(); ++next_fragment_) {
      std::vector<Work> after;
      for (const Fragment::Part& part : plan().fragments[next_fragment_].parts) {
        const std::optional<Work>& reduction = reductions_[part.tensor];
        if (!reduction) return;
        after.push_back(*reduction);
      }
      uplink_.send_fragment(next_fragment_, gradients_, std::move(after));
    }
  }

  std::vector<bool> used_tensors() const {
    std::string mine(plan().tensors.size(), '0');
    const std::vector<bool> by_slice = were_used(slices());
    for (size_t i = 0; i < by_slice.size(); ++i) {
      if (by_slice[i]) mine[uplink_.transfer().tensor_of(slices()[i])] = '1';
    }
    std::vector<bool> used(mine.size());
    for (const std::string& theirs : all_gather_text(model_.mesh().world, mine)) {
      for (size_t i = 0; i < used.size(); ++i) used[i] = used[i] || theirs[i] == '1';
    }
    return used;
  }

  std::shared_ptr<const SliceValues> gradients_;
  // By tensor: what this rank's part of its gradient waits for, once backward has finished with it.
  std::vector<std::optional<Work>> reductions_;
  size_t next_fragment_ = 0;
  int64_t samples_ = 0;
};

// A round is up to --sync-every local steps, and ends for all when the fastest site has taken them.
//
// Note [Late merge]: a site goes on stepping while its change travels. When the sum arrives, it
// takes the place of that change in the weights, and the steps since then stay. They count towards
// the next round. The sum is thus only as late as the link makes it, and not a whole round.
class LocalSteps final : public Member {
 public:
  LocalSteps(const Membership& membership, ShardedModel& model, std::shared_ptr<WireStats> stats)
      : Member(membership, model, std::move(stats)),
        sync_every_(membership.terms.sync_every),
        overlaps_(membership.overlaps) {}

  Entry join(const std::vector<StatePart>& state) override {
    const Entry entry = Member::join(state);
    for (const Slice& slice : slices()) shared_.push_back(download(slice.master.decoded()).clone());
    return entry;
  }

  void begin_step(int64_t samples, int64_t tokens) override {
    ++round_.steps;
    round_.samples += samples;
    round_.tokens += tokens;
    step_tokens_ = tokens;
  }

  std::optional<Pooled> pool_gradients(double loss) override {
    round_.loss_sum += loss * static_cast<double>(step_tokens_);
    return std::nullopt;
  }

  int64_t end_step(int64_t step) override {
    const int64_t round_end = std::min(step_ + sync_every_, last_step_);
    if (change_) {
      if (const std::optional<Verdict> verdict = uplink_.poll(step_).verdict) merge(*verdict);
    }
    if (step < round_end && (change_ || !uplink_.poll(round_end).is_called)) return step;

    if (change_) merge(uplink_.await_verdict(step_));
    send_change();
    step_ = round_end;
    if (!overlaps_ || step_ == last_step_) merge(uplink_.await_verdict(step_));
    if (step_ == last_step_) take_final_weights();
    return step_;
  }

 private:
  struct Round {
    int64_t steps = 0;
    int64_t samples = 0;
    int64_t tokens = 0;
    double loss_sum = 0;  // on this rank
  };

  at::Tensor change_of(size_t slice) const {
    return download(slices()[slice].master.decoded()).sub(shared_[slice]);
  }

  void send_change() {
    SliceValues change;
    for (size_t i = 0; i < shared_.size(); ++i) change.emplace_back(change_of(i));
    change_ = std::make_shared<const SliceValues>(std::move(change));
    const Round round = std::exchange(round_, {});
    uplink_.announce({round.tokens, round.steps});
    for (size_t fragment = 0; fragment < plan().fragments.size(); ++fragment)
      uplink_.send_fragment(fragment, change_);
    uplink_.report({sum_over_ranks(round.loss_sum) / static_cast<double>(round.tokens),
                    round.samples, std::vector<bool>(plan().tensors.size(), true)});
  }

  void merge(const Verdict& verdict) {
    // Each change makes room for what the steps since have added, which is exactly 0 if none has.
    const SliceValues& since = *change_;
    for (size_t i = 0; i < shared_.size(); ++i) {
      since[i].tensor().neg_().add_(change_of(i));
      if (verdict.is_refused) since[i].zero();
    }
    uplink_.take_sum(verdict, [&](size_t i, const at::Tensor& sum) { shared_[i].add_(sum); });
    for (size_t i = 0; i < shared_.size(); ++i)
      store(slices()[i].master, since[i].tensor().add_(shared_[i]));
    change_.reset();
    model_.on_masters_changed();
  }

  int64_t sync_every_;
  bool overlaps_;
  Tensors shared_;                             // by slice: the coordinator's weights, on the CPU
  std::shared_ptr<const SliceValues> change_;  // while it is under way
  Round round_;
  int64_t step_tokens_ = 0;
};

class MemberSite final : public Site {
 public:
  explicit MemberSite(Membership membership)
      : Site(membership.peer.context(), membership.peer.ranks()),
        membership_(std::move(membership)) {}

  SaveMode save_mode() const override { return SaveMode::kAtCoordinator; }
  uint64_t dropout_seed(uint64_t seed) const override {
    return hash_text(membership_.terms.site, seed);
  }

  std::unique_ptr<Synchronizer> synchronizer(
      ShardedModel& model, const std::array<CodecSpec, 3>& codecs) const override {
    const auto stats = [&](TensorKind kind) { return codecs[static_cast<size_t>(kind)].stats; };
    if (membership_.terms.sync_every > 0)
      return std::make_unique<LocalSteps>(membership_, model, stats(TensorKind::kWeights));
    return std::make_unique<EveryStep>(membership_, model, stats(TensorKind::kGradients));
  }

 private:
  Membership membership_;
};

}  // namespace

std::unique_ptr<Site> make_member_site(Membership membership) {
  return std::make_unique<MemberSite>(std::move(membership));
}

}  // namespace farspan::star
