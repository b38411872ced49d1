#include "sites/link/link_thread.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "runtime/watchdog/timing.h"

namespace farspan::protocol {
namespace {

// The thread checks its deadlines at least this often.
constexpr Millis kMaxPollInterval{50};

fs::file_time_type modified_at(const fs::path& file) {
  std::error_code ignored;
  return fs::last_write_time(file, ignored);
}

}  // namespace

LinkThread::LinkThread(SiteLink::Settings settings)
    : settings_(std::move(settings)), key_time_(modified_at(settings_.key)) {
  check_timeout_flag(settings_.timeout);
  if (!settings_.activity) settings_.activity = std::make_shared<Activity>();
  tls_.emplace_back(settings_.key, settings_.site, settings_.address.host);
  connections_ = Connections::create({
      .idle_timeout = settings_.patience,
      .max_unsent_bytes = 32 << 10,
      .read_bytes = 64 << 10,
      .make_transport = [this] { return make_transport(); },
      .on_socket =
          [&activity = *settings_.activity](int socket) {
            return std::make_shared<Activity::Unwatched>(activity, socket);
          },
  });
  if (!facts_of(settings_.site).dials) listen();
  if (tls_.back().key_is_exposed()) {
    log_.add(
        fmt::format("other users can read --key {0}; run `chmod 600 {0}`", settings_.key.string()));
  }
}

std::unique_ptr<Transport> LinkThread::make_transport() const {
  auto tls = std::make_unique<TlsTransport>(tls_.back());
  if (!settings_.proxy) return tls;
  return tunnel_through(*settings_.proxy, settings_.address, std::move(tls));
}

void LinkThread::listen() {
  try {
    settings_.address.port = connections_->listen(settings_.address).port;
  } catch (const std::system_error& error) {
    throw InputError(
        "cannot listen on --listen {}: {}; choose a free port above 1023, and an address of this "
        "host or 0.0.0.0 for all of them",
        settings_.address.text(), error.code().message());
  }
  connections_->start_accepting(kMaxPendingConnections);
}

void LinkThread::follow_key_file() {
  const fs::file_time_type time = modified_at(settings_.key);
  if (std::exchange(key_time_, time) == time) return;
  try {
    TlsContext& before = tls_.back();
    tls_.emplace_back(settings_.key, settings_.site, settings_.address.host);
    before.retire();
    log_.add(fmt::format("--key {} has changed, so every site must show its certificate again",
                         settings_.key.string()));
  } catch (const InputError& error) {
    log_.add(fmt::format("the key file as it was stays in force: {}", error.what()));
  }
}

void LinkThread::start(Owner owner) {
  thread_ = std::thread([this, owner = std::move(owner)] { run(owner); });
}

void LinkThread::stop() {
  stopping_ = true;
  wake();
  thread_.join();
}

void LinkThread::notify() {
  wake();
  changed_.notify_all();
}

void LinkThread::check() const {
  if (failure_) std::rethrow_exception(failure_);
}

void LinkThread::run(const Owner& owner) {
  std::string cause = "it was closed";
  try {
    // One more round runs after the stop, so that the peer is told of a failure.
    for (bool last = false; !last;) {
      last = stopping_;
      write_log();
      const std::vector<Connections::Event> events =
          connections_->poll(last ? Millis(0) : std::min(kMaxPollInterval, settings_.heartbeat));
      {
        const Lock held = lock();
        owner.update(events);
      }
      changed_.notify_all();
    }
  } catch (const std::exception& error) {
    cause = error.what();
  }
  {
    const Lock held = lock();
    failure_ = std::make_exception_ptr(Error("the link failed: {}", cause));
    owner.on_end(failure_);
  }
  changed_.notify_all();
  write_log();
}

void LinkThread::write_log() {
  for (const std::string& line : log_.take(Clock::now())) {
    if (settings_.log) settings_.log(line);
  }
}

}  // namespace farspan::protocol
