#include "sites/reconnect.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "comm/collectives.h"
#include "comm/launch_env.h"

namespace farspan {
namespace {

constexpr std::chrono::seconds kWaitOfACompleteRun{3};

std::shared_ptr<SiteLink> open_link(const SiteSpec& spec, const RankContext& context,
                                    std::function<bool()> gives_up) {
  SiteLink::Settings settings = link_settings(spec, context.activity());
  settings.gives_up = std::move(gives_up);
  auto link = std::make_shared<SiteLink>(settings);
  if (!facts_of(spec.role).dials) {
    settings.log("listening on " + spec.address.text());
  } else if (!spec.proxy &&
             !(environment_variable("HTTPS_PROXY") + environment_variable("https_proxy")).empty()) {
    settings.log("HTTPS_PROXY is set, but the link uses a proxy only if --proxy gives one");
  }
  return link;
}

class Sessions {
 public:
  Sessions(const SiteSpec& spec, const RankContext& context, const Group& ranks,
           const SessionHooks& hooks, Console& console)
      : hooks_(hooks),
        console_(console),
        is_optional_(std::make_shared<std::atomic<bool>>(hooks.already_complete.has_value())),
        link_(ranks.rank() == 0 ? open_link(spec, context, gives_up()) : nullptr),
        peer_(context, ranks, spec.role, link_) {}

  // Returns 0 or a signal's number if the job has ended at this site.
  std::optional<int> run_one() {
    try {
      peer_.await_session();
      *is_optional_ = false;
      const std::optional<int> signal = hooks_.run(peer_);
      if (link_) link_->leave();
      if (signal) return signal;
    } catch (const PeerRestarted& error) {
      console_.warn(fmt::format("{}; {}", error.what(),
                                peer_.own_role() == SiteRole::kMember
                                    ? "this site will join again"
                                    : "both will go on from the newest step that they have saved"));
    } catch (const LinkDown&) {
      if (link_) link_->leave();  // if it was this site that gave up waiting
      if (const std::optional<int> signal = stop_signal()) return signal;
      if (!*is_optional_) throw;
      console_.say(hooks_.already_complete.value_or(""));
      return 0;
    } catch (const PeerLost& error) {
      if (!refuse_and_go_on(error)) throw;
    } catch (const InputError& error) {
      if (!refuse_and_go_on(error)) throw;
    }
    return stop_signal();
  }

 private:
  std::function<bool()> gives_up() const {
    return [is_optional = is_optional_, signal = hooks_.stop_signal,
            end = std::chrono::steady_clock::now() + kWaitOfACompleteRun] {
      return signal() != 0 || (*is_optional && std::chrono::steady_clock::now() > end);
    };
  }

  // Collective. One that any rank of this site has had.
  std::optional<int> stop_signal() const {
    hooks_.on_idle();
    const auto signals =
        all_gather_numbers(peer_.ranks(), {static_cast<double>(hooks_.stop_signal())});
    const auto signal = static_cast<int>(std::ranges::max(signals)[0]);
    return signal != 0 ? std::optional(signal) : std::nullopt;
  }

  // Only a cloud goes on.
  bool refuse_and_go_on(const Error& error) const {
    const bool is_cloud = peer_.own_role() == SiteRole::kCloud;
    // A site with data may name its files in a message, so it keeps that to itself.
    if (link_) link_->refuse(is_cloud ? error.what() : "its own log has the reason");
    if (is_cloud)
      console_.warn(
          fmt::format("this edge was refused, and the cloud goes on waiting: {}", error.what()));
    return is_cloud;
  }

  const SessionHooks& hooks_;
  Console& console_;
  // Whether the job can do without the other site. The link's thread reads it.
  std::shared_ptr<std::atomic<bool>> is_optional_;
  std::shared_ptr<SiteLink> link_;
  Peer peer_;
};

}  // namespace

SiteLink::Settings link_settings(const SiteSpec& spec, std::shared_ptr<Activity> activity) {
  const auto log = [file = spec.log_file](const std::string& line) {
    Console().say(fmt::format("{:<8}{}", "link", line));
    if (file.empty()) return;
    std::ofstream out(file, std::ios::app);
    out << fmt::format("{:%FT%TZ} {}\n", fmt::gmtime(std::time(nullptr)), line) << std::flush;
    if (!out) Console().warn(fmt::format("that line could not be added to {}", file.string()));
  };
  return {.site = spec.role,
          .address = spec.address,
          .key = spec.key,
          .timeout = spec.timeout,
          .activity = std::move(activity),
          .log = log,
          .proxy = spec.proxy};
}

int run_sessions(const SiteSpec& spec, const RankContext& context, const Group& ranks,
                 const SessionHooks& hooks, Console& console) {
  Sessions sessions(spec, context, ranks, hooks, console);
  while (true) {
    if (const std::optional<int> ending = sessions.run_one()) return *ending;
  }
}

}  // namespace farspan
