#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "net/connections.h"
#include "sites/link/connection_manager.h"
#include "sites/link/site_link.h"
#include "sites/link/tls.h"

namespace farspan::protocol {

// The thread that runs a site's sockets and TLS, for one peer or for many. It also has the lock
// under which its owner keeps the sessions.
class LinkThread {
 public:
  using Lock = std::unique_lock<std::mutex>;

  // The thread calls these with the lock held.
  struct Owner {
    std::function<void(const std::vector<Connections::Event>&)> update;
    // The thread is ending, and no session can go on.
    std::function<void(const std::exception_ptr&)> on_end;
  };

  // Reads the key, and a server starts to listen. Throws InputError.
  explicit LinkThread(SiteLink::Settings settings);

  void start(Owner owner);
  // The owner must call this before it is destroyed.
  void stop();

  const SiteLink::Settings& settings() const { return settings_; }
  // These three are for the thread alone, once it has started.
  Connections& connections() { return *connections_; }
  ConnectionLog& log() { return log_; }
  // If the key file has changed, this closes all connections, and new ones must satisfy that file.
  void follow_key_file();

  Lock lock() { return Lock(mutex_); }
  // It is notified after each update.
  std::condition_variable& changed() { return changed_; }
  void wake() { connections_->wake(); }
  void notify();
  // With the lock held. Throws if the thread has failed.
  void check() const;

 private:
  std::unique_ptr<Transport> make_transport() const;
  void listen();
  void run(const Owner& owner);
  void write_log();

  SiteLink::Settings settings_;  // constant once the thread has started
  fs::file_time_type key_time_;
  // The last one is current. Connections that are closing may still use the others.
  std::list<TlsContext> tls_;
  std::unique_ptr<Connections> connections_;
  ConnectionLog log_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr failure_;  // guarded by mutex_
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace farspan::protocol
