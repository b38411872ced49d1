#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sites/link/site_link.h"

namespace farspan {

// The coordinator's end of the links with any number of sites, on one port. Each is what SiteLink
// describes, but nothing here blocks except wait(), so that one thread can serve them all. A site
// is known by the name in its certificate. The hub follows changes of its key file.
class LinkHub {
  class Impl;
  struct Site;

 public:
  // One session with one site. It must not outlive the hub.
  class Session {
   public:
    const std::string& site() const;

    // As try_write_message() and try_read_message(). They throw PeerLost once the session has
    // failed, or InputError if the site has refused the job.
    bool try_send(MessageKind kind, std::string_view payload) const;
    std::optional<Message> try_receive(std::span<const MessageRule> rules) const;

    struct Status {
      bool is_in_reach;
      uint64_t progress;  // grows whenever message bytes move, or the site reports work of its own
    };
    Status status() const;

    // Each ends the session after what is queued. The site may then begin another.
    void leave() const;
    void refuse(const std::string& reason) const;

   private:
    friend class Impl;
    Session(Impl& hub, Site& site, std::shared_ptr<protocol::Session> session)
        : hub_(&hub), site_(&site), session_(std::move(session)) {}

    Impl* hub_;
    Site* site_;
    std::shared_ptr<protocol::Session> session_;
  };

  // Starts to listen. Throws InputError. The sites are told whenever `settings.activity` ticks.
  explicit LinkHub(SiteLink::Settings settings);
  LinkHub(const LinkHub&) = delete;
  LinkHub& operator=(const LinkHub&) = delete;
  // Waits briefly for the sessions that are ending, and drops the others as a crash would.
  ~LinkHub();

  uint16_t port() const;

  // The sessions that have begun since the last call. A site's earlier session is then over.
  std::vector<Session> take_arrivals();
  // Returns when anything has happened on a connection since the last call, or after `patience`.
  void wait(std::chrono::milliseconds patience);

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace farspan
