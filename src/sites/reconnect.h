#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "base/console.h"
#include "sites/peer.h"

namespace farspan {

// How a site reaches the other one.
struct SiteSpec {
  SiteRole role = SiteRole::kEdge;
  Endpoint address;  // to dial, or to listen on
  fs::path key;
  std::chrono::milliseconds timeout{};
  std::optional<Proxy> proxy;
  fs::path log_file;  // if set, the link's log is also added to it
};

// With a log that prints each line, and adds it to the spec's file with the time.
SiteLink::Settings link_settings(const SiteSpec& spec, std::shared_ptr<Activity> activity);

struct SessionHooks {
  // Runs one session, from the handshake on. Returns 0 if the job is done, the number of a signal
  // for which this site has saved and stopped, or nothing if only the other site has stopped.
  std::function<std::optional<int>(const Peer&)> run;
  // Returns the number of a stop signal that this rank has had, or 0. Any thread may call it.
  std::function<int()> stop_signal;
  // Called between sessions, when there is nothing to save for a stop signal.
  std::function<void()> on_idle;
  // Set at an edge whose run needs no more work. It then waits only a moment for a cloud, which may
  // have been started again too, and otherwise says this.
  std::optional<std::string> already_complete;
};

// Collective. Opens the link, and runs sessions until one ends the job. Whenever the other site
// stops or restarts, this one waits for it and begins again, and so does a cloud after an edge that
// it cannot work with. Returns 0, or the signal that stopped it.
int run_sessions(const SiteSpec& spec, const RankContext& context, const Group& ranks,
                 const SessionHooks& hooks, Console& console);

}  // namespace farspan
