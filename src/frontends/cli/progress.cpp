#include "frontends/cli/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "frontends/cli/advice.h"
#include "frontends/cli/summary.h"
#include "sites/link/proxy.h"

namespace farspan {
namespace {

constexpr int64_t kLinesPerRun = 10;
constexpr double kMuchWaiting = 0.3;
constexpr std::chrono::seconds kLongestSilence{30};
constexpr const char* kAdviceInAStar =
    "if another site is slower, a larger --batch here is free; if the link is slow, the "
    "coordinator's --grad-wire or --sync-every would help";

}  // namespace

void ProgressDisplay::on_start(const Progress& progress, const StateBytes& memory) {
  shown_step_ = progress.step;
  first_step_ = progress.step + 1;
  show_summary(console_, inputs_, job_, ranks_, memory);
  if (ranks_.rank() != 0) return;
  Options record = inputs_.options;
  record.decay_steps = progress.decay_steps;
  record.force_resume = false;
  if (record.proxy.find('@') != std::string::npos)  // it has a password
    record.proxy = "http://" + Proxy::parse(record.proxy).address.text();
  replace_file(job_.run.out / "options.toml", show_options(record));
  tensorboard_ = host_.open_tensorboard(job_.run.out / "tensorboard", first_step_);
}

void ProgressDisplay::on_step(const StepMetrics& metrics) {
  if (tensorboard_) tensorboard_(metrics.step, fields_of(metrics));
  // A round of local steps has one line of metrics for all of them.
  const int64_t before = std::exchange(shown_step_, metrics.step);
  const auto steps = static_cast<double>(metrics.step - before);
  totals_.step += metrics.step - before;
  totals_.seconds += metrics.seconds;
  totals_.wait_seconds += metrics.wait_seconds;
  totals_.input_tokens += metrics.input_tokens;
  totals_.sent_bytes += metrics.sent_bytes;
  totals_.saved_bytes += metrics.saved_bytes;
  if (std::isfinite(metrics.loss)) {
    totals_.loss = metrics.loss;
    first_loss_ = first_loss_.value_or(metrics.loss);
  }
  const double weight = std::max(0.1, steps / totals_.step);
  recent_seconds_ = std::lerp(recent_seconds_, metrics.seconds / steps, weight);
  recent_tokens_ = std::lerp(recent_tokens_, metrics.input_tokens / steps, weight);

  const std::string text =
      fmt::format("step {:>{}}/{}  {}lr {:.2e}  {} tokens/s  {} left", metrics.step,
                  std::to_string(last_step_).size(), last_step_,
                  metrics.tokens > 0 ? fmt::format("loss {:.4f}  ", metrics.loss) : "", metrics.lr,
                  show_count(recent_tokens_ / recent_seconds_),
                  show_seconds(recent_seconds_ * (last_step_ - metrics.step)));
  const auto now = std::chrono::steady_clock::now();
  const int64_t every = std::max<int64_t>(1, last_step_ / kLinesPerRun);
  if (before < first_step_ || metrics.step == last_step_ || metrics.eval_loss ||
      metrics.step / every > before / every ||
      (!console_.is_terminal() && now - last_line_ > kLongestSilence)) {
    console_.say(metrics.eval_loss
                     ? fmt::format("{}  held-out loss {:.4f}", text, *metrics.eval_loss)
                     : text);
    last_line_ = now;
  }
  const int64_t width = std::clamp<int64_t>(Console::columns() - std::ssize(text) - 4, 0, 30);
  const int64_t filled = width * metrics.step / last_step_;
  console_.status(fmt::format("[{:<{}}] {}", std::string(filled, '='), width, text));
}

void ProgressDisplay::on_last_step_done() {
  if (!first_loss_) return;
  console_.say(fmt::format("Loss went from {:.4f} to {:.4f} in {} ({}, {} tokens/s).", *first_loss_,
                           totals_.loss, counted(totals_.step, "step"),
                           show_seconds(totals_.seconds),
                           show_count(totals_.input_tokens / totals_.seconds)));
  if (totals_.wait_seconds > kMuchWaiting * totals_.seconds) {
    console_.say(
        fmt::format("A rank waited for others {:.0f}% of the time: {}.",
                    100 * std::min(1.0, totals_.wait_seconds / totals_.seconds),
                    inputs_.options.join.empty() ? advice_on_waiting(job_) : kAdviceInAStar));
  }
  if (totals_.saved_bytes <= 0) return;
  const int64_t exact = totals_.sent_bytes + totals_.saved_bytes;
  console_.say(fmt::format("A rank sent {} instead of {}: quantization saved {:.0f}%.",
                           show_bytes(totals_.sent_bytes), show_bytes(exact),
                           100.0 * totals_.saved_bytes / exact));
}

}  // namespace farspan
