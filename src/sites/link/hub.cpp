#include "sites/link/hub.h"

#include <algorithm>
#include <map>
#include <utility>

#include "sites/link/link_thread.h"

namespace farspan {

// Each site's link has an Activity of its own, since a link must not report its own ticks.
struct LinkHub::Site {
  Site(std::string site_name, protocol::LinkThread& thread)
      : name(std::move(site_name)),
        settings(thread.settings()),
        manager(settings, "site " + name, thread.connections(), thread.log()) {
    settings.activity = std::make_shared<Activity>();
  }

  std::string name;
  SiteLink::Settings settings;
  protocol::ConnectionManager manager;
  std::vector<Connections::Event> events;  // of the current poll
  bool has_arrived = false;                // in the manager's session
};

class LinkHub::Impl {
 public:
  using Lock = protocol::LinkThread::Lock;

  explicit Impl(SiteLink::Settings settings) : thread_(std::move(settings)) {
    thread_.start({std::bind_front(&Impl::update, this), [this](const std::exception_ptr& failure) {
                     for (auto& [name, site] : sites_) site.manager.shut_down(failure);
                   }});
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    {
      Lock lock = thread_.lock();
      const auto is_ending = [](const auto& entry) {
        const protocol::ConnectionManager& manager = entry.second.manager;
        return manager.session()->failure() && !manager.session()->over() && manager.is_in_reach();
      };
      thread_.changed().wait_for(lock, thread_.settings().patience / 2,
                                 [&] { return std::ranges::none_of(sites_, is_ending); });
    }
    thread_.stop();
  }

  protocol::LinkThread& thread() { return thread_; }

  std::vector<Session> take_arrivals() {
    const Lock lock = thread_.lock();
    thread_.check();
    return std::exchange(arrivals_, {});
  }

  void wait(std::chrono::milliseconds patience) {
    Lock lock = thread_.lock();
    thread_.changed().wait_for(lock, patience, [this] { return has_news_; });
    has_news_ = false;
  }

  void end(protocol::Session& session, protocol::EndFrame frame) {
    const Lock lock = thread_.lock();
    session.leave(std::move(frame));
    thread_.wake();
  }

 private:
  void update(const std::vector<Connections::Event>& events) {
    if (const auto now = protocol::Clock::now(); now >= next_key_check_) {
      next_key_check_ = now + thread_.settings().heartbeat;
      thread_.follow_key_file();
      std::erase_if(owners_, [](const auto& owner) {
        return !owner.second->manager.has_connection(owner.first);
      });
    }
    for (const Connections::Event& event : events) route(event);
    has_news_ = has_news_ || !events.empty();
    const uint64_t ticks = thread_.settings().activity->ticks();
    const bool has_ticked = std::exchange(ticks_, ticks) != ticks;
    for (auto& [name, site] : sites_) {
      if (has_ticked) site.settings.activity->tick();
      update_site(site);
    }
  }

  void route(const Connections::Event& event) {
    using Kind = Connections::Event::Kind;
    if (event.kind == Kind::kEstablished)
      owners_[event.id] =
          &sites_.try_emplace(event.peer.name, event.peer.name, thread_).first->second;
    if (const auto owner = owners_.find(event.id); owner != owners_.end()) {
      owner->second->events.push_back(event);
    } else if (event.kind != Kind::kData) {
      thread_.log().add_failure(
          fmt::format("dropped a connection from {}: {}", event.address, event.text));
    }
  }

  // A site may always begin a new session, so one is started as soon as the last is over.
  void update_site(Site& site) {
    if (site.manager.session()->over()) {
      site.manager.start_session();
      site.has_arrived = false;
    }
    site.manager.update(std::exchange(site.events, {}));
    if (site.manager.session()->paired() && !std::exchange(site.has_arrived, true))
      arrivals_.push_back({*this, site, site.manager.session()});
  }

  protocol::LinkThread thread_;
  // The rest is guarded by the thread's lock.
  std::map<std::string, Site> sites_;  // all that have ever shown a trusted certificate
  std::map<Connections::Id, Site*> owners_;
  std::vector<Session> arrivals_;
  bool has_news_ = false;
  uint64_t ticks_ = 0;
  protocol::Clock::time_point next_key_check_;
};

const std::string& LinkHub::Session::site() const {
  return site_->name;
}

bool LinkHub::Session::try_send(MessageKind kind, std::string_view payload) const {
  const Impl::Lock lock = hub_->thread().lock();
  const bool was_idle = session_->outbox(protocol::stream_of(kind)).all_sent();
  if (was_idle) hub_->thread().wake();
  return protocol::try_write_message(*session_, kind, payload);
}

std::optional<Message> LinkHub::Session::try_receive(std::span<const MessageRule> rules) const {
  const Impl::Lock lock = hub_->thread().lock();
  std::optional<Message> message = protocol::try_read_message(*session_, rules);
  if (message && session_->needs_window_update()) hub_->thread().wake();
  return message;
}

LinkHub::Session::Status LinkHub::Session::status() const {
  const Impl::Lock lock = hub_->thread().lock();
  return {site_->manager.is_in_reach(), site_->manager.peer_progress()};
}

void LinkHub::Session::leave() const {
  hub_->end(*session_, {protocol::EndFrame::Cause::kLeft, ""});
}

void LinkHub::Session::refuse(const std::string& reason) const {
  hub_->end(*session_, {protocol::EndFrame::Cause::kRefused, reason});
}

LinkHub::LinkHub(SiteLink::Settings settings)
    : impl_(std::make_unique<Impl>(std::move(settings))) {}
LinkHub::~LinkHub() = default;

uint16_t LinkHub::port() const {
  return impl_->thread().settings().address.port;
}

std::vector<LinkHub::Session> LinkHub::take_arrivals() {
  return impl_->take_arrivals();
}

void LinkHub::wait(std::chrono::milliseconds patience) {
  impl_->wait(patience);
}

}  // namespace farspan
