#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/endpoint.h"

namespace farspan {

// Who is at the other end of a connection, as far as its transport can prove that.
struct PeerIdentity {
  std::string name;
  std::string fingerprint;
};

// Converts between one connection's data and its bytes on the wire. This class is plain TCP, where
// the two are the same; TLS overrides it. Every method appends to its output arguments.
class Transport {
 public:
  struct Failure {
    enum class Cause : uint8_t {
      kBroken,
      kRejected,   // one side did not accept the other's identity
      kForbidden,  // something in between does not allow the connection
    };
    std::string reason;
    Cause cause = Cause::kBroken;
  };

  virtual ~Transport() = default;

  // Whether the transport's own handshake has finished. encode() is called only after that.
  virtual bool established() const { return true; }
  virtual PeerIdentity peer() const { return {}; }

  // The first call has no bytes, so that a client can begin its handshake. After a failure, `reply`
  // tells the peer the reason.
  virtual std::optional<Failure> decode(std::string_view wire, std::string& data,
                                        std::string& /*reply*/) {
    data += wire;
    return std::nullopt;
  }

  virtual std::optional<Failure> encode(std::string_view data, std::string& wire) {
    wire += data;
    return std::nullopt;
  }
};

// An event loop over TCP connections, on which the watchdog and the site link run their protocols.
// It belongs to one thread at a time, except that any thread may call wake().
//
// A new connection is *pending* until its owner has checked the peer's greeting and calls admit().
// Anyone who can reach the port can open one, so their number and their lifetime can be limited.
class Connections {
 public:
  using Id = int64_t;  // never reused

  // A limit of zero is turned off.
  struct Options {
    // Ends a connection that stays pending, or is silent once admitted, for this long.
    std::chrono::milliseconds idle_timeout{};
    // Ends a connection whose peer's kernel acknowledges nothing for this long.
    std::chrono::milliseconds host_timeout{};
    int max_unsent_bytes = 0;  // in the kernel, where more urgent data cannot overtake them
    size_t read_bytes = 4096;
    std::function<std::unique_ptr<Transport>()> make_transport = [] {
      return std::make_unique<Transport>();
    };
    // Called with each connection's socket. The result is kept until the socket has been closed.
    std::function<std::shared_ptr<void>(int socket)> on_socket;
  };

  struct Event {
    // Each kind after kData is the last event of its connection.
    enum class Kind {
      kEstablished,
      kData,
      kDialFailed,
      kRejected,
      kForbidden,
      kClosedByPeer,
      kBroken
    };
    Kind kind = Kind::kBroken;
    Id id = 0;
    std::string address;  // the peer's host and port
    std::string text;     // the data, or the reason why the connection ended
    PeerIdentity peer;    // with kEstablished
  };

  static std::unique_ptr<Connections> create(Options options);
  virtual ~Connections() = default;

  // Returns the bound address, with a free port in place of 0. Throws std::system_error.
  virtual Endpoint listen(const Endpoint& endpoint) = 0;
  // Clients wait in the backlog until this call. Beyond `max_pending`, each displaces another.
  virtual void start_accepting(size_t max_pending) = 0;
  // On plain TCP, data can be sent at once; it is queued until the connection is made.
  virtual Id dial(const Endpoint& endpoint) = 0;

  // These four ignore a connection that has ended. After close() or drop() it has no more events:
  // close() still delivers what was sent, and drop() discards it.
  virtual void admit(Id id) = 0;
  virtual void send(Id id, std::string_view data) = 0;
  virtual void close(Id id) = 0;
  virtual void drop(Id id) = 0;

  // Whether the connection is open and the kernel has taken all that was sent on it.
  virtual bool flushed(Id id) const = 0;
  // Whether the peers' hosts have acknowledged all that was sent. The process may then exit: the
  // reset that its unread data would cause can no longer discard anything.
  virtual bool all_acknowledged() const = 0;

  // Moves bytes. Returns as soon as anything has happened or wake() is called, or after `timeout`.
  virtual std::vector<Event> poll(std::chrono::milliseconds timeout) = 0;
  virtual void wake() = 0;
};

}  // namespace farspan
