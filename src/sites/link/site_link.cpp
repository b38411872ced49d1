#include "sites/link/site_link.h"

#include <algorithm>
#include <array>
#include <utility>

#include "sites/link/link_thread.h"

namespace farspan {
namespace {

using protocol::EndFrame;
using protocol::Session;
using protocol::stream_of;

// A caller copies at most this much before it lets the link's thread take the lock.
constexpr size_t kMaxCopyBytes = size_t{256} << 10;

}  // namespace

// Each call holds on to the session in which it began, so it never touches the next one's streams.
class SiteLink::Impl {
 public:
  explicit Impl(Settings settings)
      : thread_(std::move(settings)),
        manager_(thread_.settings(), fmt::format("the {}", facts_of(thread_.settings().site).peer),
                 thread_.connections(), thread_.log()) {
    thread_.start({std::bind_front(&protocol::ConnectionManager::update, &manager_),
                   std::bind_front(&protocol::ConnectionManager::shut_down, &manager_)});
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { thread_.stop(); }

  uint16_t port() const { return thread_.settings().address.port; }

  void await_peer() {
    end({});
    Lock lock = thread_.lock();
    thread_.check();
    manager_.start_session();
    thread_.wake();
    const auto session = manager_.session();
    thread_.changed().wait(lock, [&] { return session->paired() || session->over(); });
    if (!session->paired()) std::rethrow_exception(session->failure());
  }

  std::shared_ptr<Session> current_session() {
    const Lock lock = thread_.lock();
    return manager_.session();
  }

  std::shared_ptr<Session> open_background() {
    const Lock lock = thread_.lock();
    manager_.session()->open_background();
    thread_.wake();
    return manager_.session();
  }

  void send(const std::shared_ptr<Session>& session, MessageKind kind, std::string_view payload) {
    Lock lock = thread_.lock();
    session->count_sent(kind, payload.size());
    write(lock, *session, stream_of(kind), protocol::encode_header({kind, payload.size()}));
    write(lock, *session, stream_of(kind), payload);
  }

  std::string receive(const std::shared_ptr<Session>& session, MessageKind kind, int64_t min_size,
                      int64_t max_size) {
    Lock lock = thread_.lock();
    const size_t stream = stream_of(kind);
    const std::string header = read(lock, *session, stream, protocol::kMessageHeaderSize);
    try {
      const std::array rules{MessageRule{kind, min_size, max_size}};
      return read(lock, *session, stream, protocol::decode_header(header, rules).size);
    } catch (const protocol::ProtocolError& error) {
      session->fail(error);
      thread_.notify();
      std::rethrow_exception(session->failure());
    }
  }

  std::optional<Message> try_receive(std::span<const MessageRule> rules,
                                     std::chrono::milliseconds patience) {
    Lock lock = thread_.lock();
    const auto session = manager_.session();
    std::optional<Message> message;
    thread_.changed().wait_for(lock, patience, [&] {
      message = protocol::try_read_message(*session, rules);
      return message.has_value();
    });
    if (session->needs_window_update()) thread_.wake();
    return message;
  }

  // Waits for the peer's answer for as long as bytes move, and a short while longer.
  void end(EndFrame frame) {
    Lock lock = thread_.lock();
    const auto session = manager_.session();
    session->leave(std::move(frame));
    thread_.notify();
    while (!session->over()) {
      const uint64_t bytes_moved = session->bytes_moved();
      const auto changed = [&] { return session->over() || session->bytes_moved() != bytes_moved; };
      if (thread_.changed().wait_for(lock, thread_.settings().patience / 2, changed)) continue;
      session->fail(session->failure());
      thread_.notify();
    }
  }

 private:
  using Lock = protocol::LinkThread::Lock;

  static void yield_lock(Lock& lock) {
    lock.unlock();
    lock.lock();
  }

  void write(Lock& lock, Session& session, size_t stream, std::string_view bytes) {
    protocol::Outbox& outbox = session.outbox(stream);
    while (!bytes.empty()) {
      thread_.changed().wait(lock, [&] { return session.failure() || outbox.room() > 0; });
      if (session.failure()) std::rethrow_exception(session.failure());
      if (outbox.all_sent()) thread_.wake();
      bytes.remove_prefix(outbox.write(bytes.substr(0, kMaxCopyBytes)));
      if (!bytes.empty()) yield_lock(lock);
    }
  }

  std::string read(Lock& lock, Session& session, size_t stream, size_t size) {
    protocol::Inbox& inbox = session.inbox(stream);
    std::string bytes;
    bytes.reserve(size);
    while (bytes.size() < size) {
      const size_t part = std::min(size - bytes.size(), kMaxCopyBytes);
      thread_.changed().wait(lock, [&] { return session.failure() || inbox.size() >= part; });
      if (session.failure() && (!session.complete() || inbox.size() < part)) {
        std::rethrow_exception(session.failure());
      }
      inbox.read(bytes, part);
      if (inbox.needs_window_update()) thread_.wake();
      if (bytes.size() < size) yield_lock(lock);
    }
    return bytes;
  }

  protocol::LinkThread thread_;
  protocol::ConnectionManager manager_;  // guarded by the thread's lock, with its sessions
};

SiteLink::SiteLink(Settings settings) : impl_(std::make_shared<Impl>(std::move(settings))) {}
SiteLink::~SiteLink() = default;

uint16_t SiteLink::port() const {
  return impl_->port();
}

void SiteLink::await_peer() {
  impl_->await_peer();
}

void SiteLink::send(MessageKind kind, std::string_view payload) {
  impl_->send(impl_->current_session(), kind, payload);
}

std::string SiteLink::receive(MessageKind kind, int64_t min_size, int64_t max_size) {
  return impl_->receive(impl_->current_session(), kind, min_size, max_size);
}

std::optional<Message> SiteLink::try_receive(std::span<const MessageRule> rules,
                                             std::chrono::milliseconds patience) {
  return impl_->try_receive(rules, patience);
}

BackgroundStream SiteLink::open_background() {
  const auto session = impl_->open_background();
  return {std::bind_front(&Impl::send, impl_, session, MessageKind::kCheckpoint),
          std::bind_front(&Impl::receive, impl_, session, MessageKind::kCheckpoint)};
}

void SiteLink::leave() {
  impl_->end({EndFrame::Cause::kLeft, ""});
}

void SiteLink::refuse(const std::string& reason) {
  impl_->end({EndFrame::Cause::kRefused, reason});
}

}  // namespace farspan
