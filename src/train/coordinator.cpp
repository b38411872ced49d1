#include "train/coordinator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "runtime/tensor_memory.h"
#include "sites/star/round.h"
#include "train/coordinator_state.h"
#include "train/divergence.h"
#include "train/result.h"

namespace farspan {
namespace {

using star::Letter;

class Coordinator {
 public:
  Coordinator(const Job& job, const CoordinatorSpec& spec, RunObserver& observer, Console& console)
      : job_(job),
        spec_(spec),
        observer_(observer),
        console_(console),
        central_{job.update.optimizer, job.update.clip, job.update.norm_type, spec.terms.wire,
                 spec.outer},
        output_(job.run.out, mesh_.world),
        link_(link_settings(spec.link, mesh_.context.activity())),
        state_(job, output_, mesh_, spec.terms.tensors, central_),
        hub_(link_),
        roster_(hub_, roster_spec()),
        metrics_(output_.metrics(), step()) {}

  int run(const std::function<int()>& stop_signal) {
    stop_signal_ = stop_signal;
    begin();
    try {
      while (step() < job_.run.last_step && take_round()) continue;
      if (step() == job_.run.last_step) return finish();
    } catch (const star::SitesMissing& error) {
      roster_.dismiss(error.what());
      state_.save();
      throw Error(
          "{}; {}start all the sites and the coordinator again, raise --timeout, or give "
          "--min-sites",
          error.what(), step() > 0 ? fmt::format("step {} is saved, so ", step()) : "");
    } catch (const std::exception&) {
      roster_.dismiss();  // the journal has every round, and the sites wait for a restart
      throw;
    }
    roster_.dismiss();
    state_.save();
    console_.say(
        fmt::format("Stopped and saved at step {}. The same command goes on from there.", step()));
    return stop_signal_();
  }

 private:
  int64_t step() const { return state_.progress().step; }

  star::RosterSpec roster_spec() {
    return {.sites = spec_.sites,
            .min_sites = spec_.min_sites,
            .timeout = spec_.link.timeout,
            .shape = state_.shape(),
            .most_steps = std::max<int64_t>(1, spec_.terms.sync_every),
            .terms = std::bind_front(&Coordinator::terms_for, this),
            .start = std::bind_front(&Coordinator::start_for, this),
            .log = link_.log,
            .warn = [this](const std::string& line) { console_.warn(line); }};
  }

  Letter terms_for(const std::string& site) const {
    star::Terms terms = spec_.terms;
    terms.site = site;
    terms.flags["decay-steps"] = std::to_string(state_.progress().decay_steps);
    return Letter::of(MessageKind::kHandshake, encode_terms(terms));
  }

  // At step 0 a site has the state already, and after the last it needs only the weights.
  std::vector<Letter> start_for(const std::string& site) {
    link_.log(fmt::format("site {} joins at step {}", site, step()));
    uint8_t roles = step() == job_.run.last_step ? 1 : state_.model().roles_for_sites();
    if (step() == 0) roles = 0;
    const star::StartMessage start{step(), state_.progress().updates, state_.samples_of(site),
                                   roles};
    std::vector<Letter> letters = letters_of_state(roles);
    letters.insert(letters.begin(), Letter::of(MessageKind::kStart, encode(start)));
    return letters;
  }

  // They are read from the state as they leave. No round ends before their site has had them all.
  std::vector<Letter> letters_of_state(size_t roles) {
    std::vector<Letter> letters;
    const star::CentralModel& model = state_.model();
    for (size_t role = 0; role < roles; ++role) {
      for (size_t fragment = 0; fragment < model.plan().fragments.size(); ++fragment) {
        letters.push_back({MessageKind::kWeights, [&model, role, fragment] {
                             return std::make_shared<const std::string>(
                                 model.encode_state(role, fragment));
                           }});
      }
    }
    return letters;
  }

  void begin() {
    const ShardedModel::PersistentBytes buckets = state_.model().model().persistent_bytes();
    memory_ = {buckets.weights, buckets.gradients};
    for (const StatePart& part : state_.model().state())
      memory_.optimizer += part.role == StateRole::kWeight ? 0 : part.values.nbytes();
    observer_.on_start(state_.progress(), memory_);
    for (const std::string& warning : state_.warnings()) console_.warn(warning);
    if (step() > 0) console_.say(fmt::format("Resuming from step {}.", step()));
    link_.log("listening on " + spec_.link.address.text());
  }

  // Returns false for a stop signal. The ticks tell waiting sites that the wait has a limit here.
  bool serve_until(const std::function<bool()>& is_over) {
    while (!is_over()) {
      if (stop_signal_() != 0) return false;
      roster_.serve();
      mesh_.context.tick();
    }
    return true;
  }

  bool take_round() {
    const auto start = std::chrono::steady_clock::now();
    star::Round round(roster_, state_.model(), central_, spec_.min_sites);
    if (!serve_until([&] { return round.advance(); })) return false;

    const std::map<std::string, star::Round::Part> parts = round.parts();
    StepMetrics metrics = metrics_of(parts);
    star::RoundSum sum = round.take_sum();
    metrics.grad_norm = round.is_spoilt() ? NAN : state_.model().load(sum);
    metrics.skipped = metrics.tokens == 0 || !std::isfinite(metrics.grad_norm);
    if (metrics.skipped) sum.fragments.clear();
    for (const std::string& fragment : sum.fragments)
      metrics.sent_bytes += std::ssize(fragment) * std::ssize(parts);
    metrics.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    // A restart drops the lines of rounds that it does not have, so this comes first.
    metrics_.write(metrics);

    star::SiteSamples samples;
    for (const auto& [site, part] : parts) samples[site] = part.report.samples;
    star::Verdict verdict{metrics.step, metrics.grad_norm, !metrics.skipped, false, sum.used};
    state_.commit(metrics.step, samples, std::move(sum), [&] {
      roster_.begin_round();
      for (const auto& [site, part] : parts) {
        verdict.is_refused = part.is_refused;
        roster_.send(site, Letter::of(MessageKind::kVerdict, encode(verdict)));
      }
    });
    observer_.on_step(metrics);
    check_divergence(metrics);
    return true;
  }

  StepMetrics metrics_of(const std::map<std::string, star::Round::Part>& parts) const {
    const int64_t reached =
        std::min(step() + std::max<int64_t>(1, spec_.terms.sync_every), job_.run.last_step);
    StepMetrics metrics{.step = reached,
                        .lr = state_.learning_rate_at(reached),
                        .peak_bytes = tensor_memory::take_peak_bytes(c10::kCPU),
                        .state_bytes = memory_.total()};
    for (const auto& [site, part] : parts) {
      const auto [tokens, steps] = part.announcement;
      metrics.sites[site] = {tokens, steps, part.is_refused};
      if (part.is_refused || tokens == 0) continue;
      metrics.tokens += tokens;
      metrics.loss += part.report.loss * static_cast<double>(tokens);
    }
    metrics.loss /= static_cast<double>(metrics.tokens);
    metrics.input_tokens = metrics.tokens;  // the sites report only their supervised tokens
    return metrics;
  }

  void check_divergence(const StepMetrics& metrics) {
    std::vector<std::string> refused;
    for (const auto& [site, part] : metrics.sites) {
      if (!part.is_refused) continue;
      refused.push_back("site " + site);
      console_.warn(fmt::format("site {}'s update for step {} is not finite, and is refused; {}",
                                site, metrics.step,
                                metrics.skipped ? "the step is skipped" : "the others go on"));
    }
    if (std::isfinite(metrics.grad_norm)) {
      if (!metrics.skipped) non_finite_rounds_ = 0;
      return;
    }
    if (refused.empty())
      console_.warn(
          fmt::format("step {} is skipped: the sum of the updates overflows", metrics.step));
    if (!has_diverged(++non_finite_rounds_, metrics.step, metrics.step == job_.run.last_step))
      return;
    roster_.dismiss("it has diverged");
    throw_diverged(non_finite_rounds_, metrics.step,
                   refused.empty() ? "their sum" : show_list(refused, "and"));
  }

  int finish() {
    observer_.on_last_step_done();
    roster_.begin_farewell();
    for (const Letter& letter : letters_of_state(1)) roster_.send_to_all(letter);
    state_.save();
    console_.say(
        write_result(job_, state_.model().model(), output_, Site(mesh_.context, mesh_.world)));
    try {
      serve_until([this] { return roster_.all_are_done(); });
    } catch (const star::SitesMissing& error) {
      console_.warn(error.what());
    }
    if (const int64_t count = std::ssize(roster_.done()); count < spec_.sites) {
      console_.warn(
          fmt::format("{} of {} got the model just now; to give it to another, start that site and "
                      "the coordinator again",
                      count, counted(spec_.sites, "site")));
    }
    roster_.dismiss();
    return stop_signal_();
  }

  const Job& job_;
  const CoordinatorSpec& spec_;
  RunObserver& observer_;
  Console& console_;
  star::CentralSpec central_;
  Mesh mesh_;
  Output output_;
  SiteLink::Settings link_;
  CoordinatorState state_;
  LinkHub hub_;
  star::Roster roster_;
  MetricsFile metrics_;
  StateBytes memory_;
  std::function<int()> stop_signal_;
  int64_t non_finite_rounds_ = 0;  // in a row
};

}  // namespace

std::vector<star::TensorFacts> trained_tensors(const ModelSpec& model) {
  const std::unique_ptr<ModelWeights> weights = model.architecture().weights(model.lora, /*tp=*/1);
  TensorShapes unlisted = tensor_shapes(model.architecture(), model.lora);
  std::vector<star::TensorFacts> tensors;
  for (const Unit& unit : weights->units()) {
    for (const Parameter* parameter : unit.parameters) {
      for (const Piece& piece : parameter->pieces()) {
        if (auto tensor = unlisted.extract(piece.name))
          tensors.push_back({tensor.key(), tensor.mapped()});
      }
    }
  }
  std::ranges::reverse(tensors);
  return tensors;
}

int run_coordinator(const Job& job, const CoordinatorSpec& spec,
                    const std::function<std::function<int()>()>& listen_for_stop,
                    RunObserver& observer, Console& console) {
  Coordinator coordinator(job, spec, observer, console);
  return coordinator.run(listen_for_stop());
}

}  // namespace farspan
