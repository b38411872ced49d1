#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/file.h"
#include "net/endpoint.h"
#include "runtime/watchdog/activity.h"
#include "sites/link/message.h"
#include "sites/link/proxy.h"
#include "sites/link/role.h"

namespace farspan {

// The session has ended before the job did, through no fault of this site, whose state is sound.
class PeerLost : public Error {
 public:
  using Error::Error;
};

// The other site has restarted, or has left in order to restart, and has lost the session's state.
class PeerRestarted : public PeerLost {
 public:
  using PeerLost::PeerLost;
};

// The other site was out of reach until the time-out, or until this site gave up waiting.
class LinkDown : public PeerLost {
 public:
  using PeerLost::PeerLost;
};

// A stream for checkpoints, which uses only the bandwidth that the others leave. It belongs to one
// session, and acts as SiteLink::send() and receive() do. It keeps the link alive.
struct BackgroundStream {
  std::function<void(std::string_view payload)> send;
  std::function<std::string(int64_t min_size, int64_t max_size)> receive;
};

// Three ordered, reliable streams of messages between two sites, over one TLS connection: one for
// activations, one for gradients, one for the rest. One site dials and the other listens.
// If the connection drops, the client dials again and the streams resume; callers see only a delay.
// A failure is sticky: every call throws the same error until await_peer() is called again.
// Each stream may have one sending and one receiving thread at a time.
//
// The link ticks `activity` while message bytes move, while it looks for the peer, and when the
// peer's own activity has ticked. Callers hold the Activity::Waiting.
class SiteLink {
 public:
  struct Settings {
    SiteRole site = SiteRole::kEdge;
    Endpoint address;  // to dial, or to listen on
    fs::path key;
    std::chrono::milliseconds timeout{};  // the longest time without a connection
    std::shared_ptr<Activity> activity;
    // Connections made, lost and refused, and what was sent on them. Called on the link's own
    // thread.
    std::function<void(const std::string&)> log;
    // If set, it is asked on the link's own thread while the peer is out of reach. True ends the
    // wait as the time-out would.
    std::function<bool()> gives_up;
    std::chrono::milliseconds heartbeat{1000};
    // How long a new connection may take to send its greeting, and may be silent after that.
    std::chrono::milliseconds patience{10000};
    std::optional<Proxy> proxy;  // through which to dial
  };

  // Reads the key, and the cloud starts to listen. Throws InputError.
  explicit SiteLink(Settings settings);
  SiteLink(const SiteLink&) = delete;
  SiteLink& operator=(const SiteLink&) = delete;
  // Drops the connection as a crash would; leave() first delivers what is queued.
  ~SiteLink();

  // The port, which the system chooses if Settings gave 0.
  uint16_t port() const;

  // Ends the session, if there is one, and waits for a new one with empty streams.
  // Throws LinkDown at the time-out, which restarts whenever a connected peer makes progress. On
  // a client it throws InputError if either site rejects the other's key or version.
  void await_peer();

  // Returns when `payload` has been queued, which takes time only if the stream's window is full.
  void send(MessageKind kind, std::string_view payload);

  // The next message of `kind`'s stream. One of another kind, or whose length is not from
  // `min_size` to `max_size`, fails the link before anything is allocated for it.
  std::string receive(MessageKind kind, int64_t min_size, int64_t max_size);

  // Waits at most `patience` for a whole message that one of the rules allows; see
  // try_read_message().
  std::optional<Message> try_receive(std::span<const MessageRule> rules,
                                     std::chrono::milliseconds patience = {});

  // Both sites must open it, and so must know that the other is not of the first release.
  BackgroundStream open_background();

  // Both end the session, and wait briefly for the peer to receive all that was sent. The peer can
  // still read that. After it, its receive() throws the following, as its send() does at once:
  void leave();                            // PeerRestarted
  void refuse(const std::string& reason);  // InputError, with the reason

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace farspan
