#include "sites/star/round.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace farspan::star {

Round::Round(Roster& roster, const CentralModel& model, const CentralSpec& spec, int min_sites)
    : roster_(roster), model_(model), spec_(spec), min_sites_(min_sites) {}

bool Round::advance() {
  if (version_ != roster_.version()) restart();
  if (!roster_.has_quorum()) return false;
  if (spec_.outer) call_the_others();
  const size_t fragments = model_.plan().fragments.size();
  // A spoilt round goes on, so that every site at fault is named.
  while (refused_.size() < updates_.size() && sums_.size() < fragments && has_arrived(sums_.size()))
    add_next_fragment();
  return std::ranges::all_of(updates_,
                             [](const auto& site) { return site.second->report.has_value(); });
}

void Round::restart() {
  version_ = roster_.version();
  updates_ = roster_.updates();
  refused_.clear();
  has_called_ = false;
  sums_.clear();
}

void Round::call_the_others() {
  const auto has_announced = [](const auto& site) { return site.second->announcement.has_value(); };
  if (has_called_ || std::ranges::none_of(updates_, has_announced)) return;
  has_called_ = true;
  for (const auto& site : updates_) {
    if (!has_announced(site)) roster_.send(site.first, Letter::of(MessageKind::kCall, ""));
  }
}

bool Round::has_arrived(size_t fragment) const {
  return std::ranges::all_of(updates_, [&](const auto& site) {
    return refused_.contains(site.first) || site.second->fragments.size() > fragment;
  });
}

// Every token counts the same. A change over fewer steps is smaller, so it is first scaled to the
// mean number of steps, as in FedNova; otherwise a slow site would lose twice.
std::map<std::string, double> Round::weights() const {
  std::map<std::string, double> weights;
  double tokens = 0;
  double token_steps = 0;
  for (const auto& [site, update] : updates_) {
    if (refused_.contains(site)) continue;
    const Announcement own = update->announcement.value_or(Announcement());
    weights[site] = static_cast<double>(own.tokens) / static_cast<double>(own.steps);
    tokens += static_cast<double>(own.tokens);
    token_steps += static_cast<double>(own.tokens) * static_cast<double>(own.steps);
  }
  for (auto& [site, weight] : weights)
    weight = tokens > 0 ? weight / tokens * (token_steps / tokens) : 0;
  return weights;
}

void Round::add_next_fragment() {
  const size_t index = sums_.size();
  const Fragment& fragment = model_.plan().fragments[index];
  const at::Tensor mean = at::zeros({fragment.values}, at::kFloat);
  for (const auto& [site, weight] : weights()) {
    const at::Tensor values =
        decode_fragment(fragment, spec_.wire, updates_.at(site)->fragments[index]);
    // Finite values can still be so large that the norm of the sum would overflow.
    if (!std::isfinite(at::linalg_vector_norm(values).item<float>())) {
      refused_.insert(site);
      sums_.clear();
      return;
    }
    mean.add_(values, weight);
  }
  sums_.push_back(model_.encode_sum(index, mean));
  if (!is_spoilt())
    roster_.send_to_all(Letter::of(MessageKind::kSum, encode_sum(index, sums_.back())));
}

std::map<std::string, Round::Part> Round::parts() const {
  std::map<std::string, Part> parts;
  for (const auto& [site, update] : updates_) {
    parts[site] = {update->announcement.value_or(Announcement()), update->report.value_or(Report()),
                   refused_.contains(site)};
  }
  return parts;
}

RoundSum Round::take_sum() {
  RoundSum sum{std::move(sums_), std::vector<bool>(model_.plan().tensors.size())};
  for (const auto& [site, part] : parts()) {
    if (part.is_refused) continue;
    for (size_t i = 0; i < sum.used.size(); ++i) sum.used[i] = sum.used[i] || part.report.used[i];
  }
  return sum;
}

}  // namespace farspan::star
