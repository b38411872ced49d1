#include "net/connections.h"

#include <fmt/format.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "net/sockets.h"

namespace farspan {
namespace {

using std::chrono::steady_clock;

// Bounds the bytes that one poll() returns, and the time for which a flood can hold the thread.
constexpr int kMaxHandlersPerPoll = 32;
// Without this pause, a persistent error such as a lack of file descriptors would spin.
constexpr std::chrono::milliseconds kPauseAfterAcceptError{100};

// Both ends then take a name such as localhost for the same address.
std::vector<tcp::endpoint> ipv4_first(std::vector<tcp::endpoint> addresses) {
  std::ranges::stable_partition(addresses, [](const auto& end) { return end.address().is_v4(); });
  return addresses;
}

Connections::Event::Kind event_of(Transport::Failure::Cause cause) {
  using enum Connections::Event::Kind;
  if (cause == Transport::Failure::Cause::kRejected) return kRejected;
  return cause == Transport::Failure::Cause::kForbidden ? kForbidden : kBroken;
}

struct Connection {
  enum class State { kPending, kAdmitted, kClosing };

  Connections::Id id;
  Endpoint peer;
  steady_clock::time_point deadline;
  std::unique_ptr<Transport> transport;
  std::shared_ptr<void> socket_guard;  // the result of Options::on_socket
  tcp::socket socket;
  State state = State::kPending;
  bool connected = false;
  bool established = false;
  bool received_any = false;
  std::string reading;  // the buffer of the read in flight
  std::string writing;  // the buffer of the write in flight
  std::string queued;
};
// Asio's handlers share ownership, since they still run after a connection has been dropped.
using ConnectionPtr = std::shared_ptr<Connection>;

class AsioConnections : public Connections {
 public:
  explicit AsioConnections(Options options) : options_(std::move(options)) {}

  Endpoint listen(const Endpoint& endpoint) override {
    std::error_code error;
    for (const auto& address : ipv4_first(resolve(endpoint, tcp::resolver::passive, error))) {
      error = try_listen(acceptor_, address);
      if (!error) return {address.address().to_string(), acceptor_.local_endpoint().port()};
      if (error == asio::error::address_in_use) break;
    }
    throw std::system_error(error);
  }

  void start_accepting(size_t max_pending) override {
    max_pending_ = max_pending;
    next_accept_ = steady_clock::now();
  }

  Id dial(const Endpoint& endpoint) override {
    const ConnectionPtr connection = add(tcp::socket(io_), endpoint);
    std::error_code not_numeric;
    const asio::ip::address address = asio::ip::make_address(endpoint.host, not_numeric);
    if (!not_numeric) {
      connect(connection, {{address, endpoint.port}});
      return connection->id;
    }
    // A name is resolved for each dial, since a peer that restarts may return at another address.
    resolver_.async_resolve(endpoint.host, std::to_string(endpoint.port),
                            tcp::resolver::numeric_service,
                            [this, connection](const std::error_code& error, const auto& found) {
                              if (!survives(connection, error)) return;
                              connect(connection, ipv4_first({found.begin(), found.end()}));
                            });
    return connection->id;
  }

  void admit(Id id) override {
    if (const ConnectionPtr connection = find_open(id)) connection->state = State::kAdmitted;
  }

  void send(Id id, std::string_view data) override {
    const ConnectionPtr connection = find_open(id);
    if (connection)
      send_output(connection, connection->transport->encode(data, connection->queued));
  }

  // The socket is read to its end. Unread bytes would cause a reset, which can lose what was sent.
  void close(Id id) override {
    const ConnectionPtr connection = find_open(id);
    if (!connection) return;
    connection->state = State::kClosing;
    if (!connection->received_any) drop(id);
    write(connection);
  }

  void drop(Id id) override {
    const auto entry = connections_.extract(id);
    if (entry.empty()) return;
    std::error_code ignored;
    std::ignore = entry.mapped()->socket.close(ignored);
    entry.mapped()->connected = false;
    entry.mapped()->socket_guard.reset();
  }

  bool flushed(Id id) const override {
    const ConnectionPtr connection = find_open(id);
    return connection && connection->queued.empty() && connection->writing.empty();
  }

  bool all_acknowledged() const override {
    return std::ranges::all_of(connections_, [](const auto& entry) {
      Connection& connection = *entry.second;
      int unacknowledged = 0;
      ioctl(connection.socket.native_handle(), SIOCOUTQ, &unacknowledged);
      return connection.queued.empty() && connection.writing.empty() && unacknowledged == 0;
    });
  }

  std::vector<Event> poll(std::chrono::milliseconds timeout) override {
    if (steady_clock::now() >= next_accept_) accept();
    if (events_.empty()) io_.run_one_for(timeout);
    int handlers = 0;
    while (handlers < kMaxHandlersPerPoll && io_.poll_one() > 0) ++handlers;
    if (options_.idle_timeout.count() > 0) end_idle_connections();
    return std::exchange(events_, {});
  }

  void wake() override {
    asio::post(io_, [] {});
  }

 private:
  using Kind = Event::Kind;
  using State = Connection::State;

  ConnectionPtr add(tcp::socket socket, const Endpoint& peer) {
    const Id id = next_id_++;
    return connections_[id] = std::make_shared<Connection>(
               Connection{id, peer, steady_clock::now() + options_.idle_timeout,
                          options_.make_transport(), nullptr, std::move(socket)});
  }

  ConnectionPtr find_open(Id id) const {
    const auto found = connections_.find(id);
    const bool open = found != connections_.end() && found->second->state != State::kClosing;
    return open ? found->second : nullptr;
  }

  void emit(const Connection& connection, Kind kind, std::string text, PeerIdentity peer = {}) {
    if (connection.state == State::kClosing) return;
    events_.push_back(
        {kind, connection.id, connection.peer.text(), std::move(text), std::move(peer)});
  }

  void end(const Connection& connection, Kind kind, std::string reason) {
    emit(connection, kind, std::move(reason));
    drop(connection.id);
  }

  // Whether the connection is still there after an operation that finished with `error`.
  bool survives(const ConnectionPtr& connection, const std::error_code& error) {
    if (!connections_.contains(connection->id)) return false;
    if (!error) return true;
    const bool eof = error == asio::error::eof;
    const Kind kind =
        eof || error == asio::error::connection_reset ? Kind::kClosedByPeer : Kind::kBroken;
    end(*connection, connection->connected ? kind : Kind::kDialFailed,
        eof ? "it closed the connection" : error.message());
    return false;
  }

  void end_idle_connections() {
    const steady_clock::time_point now = steady_clock::now();
    for (auto next = connections_.begin(); next != connections_.end();) {
      const ConnectionPtr connection = (next++)->second;
      if (now < connection->deadline) continue;
      const bool admitted = connection->state == State::kAdmitted;
      end(*connection, Kind::kBroken,
          fmt::format("it {} {:g} s", admitted ? "was silent for" : "sent no greeting within",
                      std::chrono::duration<double>(options_.idle_timeout).count()));
    }
  }

  // Each dial tries one address. If that one does not answer, the next dial tries the next.
  void connect(const ConnectionPtr& connection, const std::vector<tcp::endpoint>& addresses) {
    const tcp::endpoint& address = addresses.at(next_address_++ % addresses.size());
    std::error_code opened;
    if (!survives(connection, connection->socket.open(address.protocol(), opened))) return;
    configure(*connection);
    connection->socket.async_connect(address, [this, connection](const std::error_code& error) {
      if (!survives(connection, error ? error : refuse_self_connection(connection->socket))) return;
      --next_address_;
      start(connection);
    });
  }

  void accept() {
    next_accept_ = steady_clock::time_point::max();
    acceptor_.async_accept([this](const std::error_code& error, tcp::socket socket) {
      next_accept_ = error ? steady_clock::now() + kPauseAfterAcceptError : steady_clock::now();
      if (error) return;
      const Endpoint peer = remote_end(socket.native_handle()).value_or(Endpoint{"unknown"});
      make_room();
      const ConnectionPtr connection = add(std::move(socket), peer);
      configure(*connection);
      start(connection);
    });
  }

  // Ends the pending connection that is least likely to be a real peer's: one that has not finished
  // its handshake, from the host that has the most pending connections.
  void make_room() {
    std::vector<ConnectionPtr> pending;
    std::map<std::string, int> count_by_host;
    for (const auto& [id, connection] : connections_) {
      if (connection->state == State::kAdmitted) continue;
      pending.push_back(connection);
      ++count_by_host[connection->peer.host];
    }
    if (pending.size() < max_pending_) return;
    const auto priority = [&](const ConnectionPtr& connection) {
      return std::tuple(connection->state != State::kClosing, connection->established,
                        -count_by_host[connection->peer.host], connection->received_any,
                        connection->id);
    };
    end(*std::ranges::min(pending, {}, priority), Kind::kBroken,
        "too many connections had not sent a greeting yet");
  }

  void configure(Connection& connection) const {
    const int socket = connection.socket.native_handle();
    const auto set = [socket](int level, int name, int value) {
      setsockopt(socket, level, name, &value, sizeof value);
    };
    close_on_exec(socket);
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(IPPROTO_TCP, TCP_NOTSENT_LOWAT, options_.max_unsent_bytes);
    if (options_.host_timeout.count() > 0) {
      set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(options_.host_timeout.count()));
      // Keep-alive probes give the host something to acknowledge while no data is being sent.
      set(SOL_SOCKET, SO_KEEPALIVE, 1);
      set(IPPROTO_TCP, TCP_KEEPIDLE, 2);
      set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
    }
    if (options_.on_socket) connection.socket_guard = options_.on_socket(socket);
  }

  void start(const ConnectionPtr& connection) {
    connection->connected = true;
    connection->reading.resize(options_.read_bytes);
    decode(connection, {});
    read(connection);
  }

  void read(const ConnectionPtr& connection) {
    const auto on_read = [this, connection](const std::error_code& error, size_t size) {
      if (!survives(connection, error)) return;
      connection->received_any = true;
      if (connection->state != State::kClosing) {
        decode(connection, {connection->reading.data(), size});
      }
      read(connection);
    };
    connection->socket.async_read_some(asio::buffer(connection->reading), on_read);
  }

  void decode(const ConnectionPtr& connection, std::string_view wire) {
    if (connection->state == State::kAdmitted) {
      connection->deadline = steady_clock::now() + options_.idle_timeout;
    }
    std::string data;
    const auto failure = connection->transport->decode(wire, data, connection->queued);
    if (connection->transport->established() && !std::exchange(connection->established, true)) {
      emit(*connection, Kind::kEstablished, "", connection->transport->peer());
    }
    if (!data.empty()) emit(*connection, Kind::kData, std::move(data));
    send_output(connection, failure);
  }

  // Sends the transport's output, and closes the connection if the transport has failed.
  void send_output(const ConnectionPtr& connection,
                   const std::optional<Transport::Failure>& failure) {
    if (failure) {
      emit(*connection, event_of(failure->cause), failure->reason);
      close(connection->id);
    }
    write(connection);
  }

  void write(const ConnectionPtr& connection) {
    if (!connection->connected || !connection->writing.empty()) return;
    if (connection->queued.empty()) {
      if (connection->state == State::kClosing)
        shutdown(connection->socket.native_handle(), SHUT_WR);
      return;
    }
    connection->writing.swap(connection->queued);
    // An error is left for read() to find, after any data that the peer sent before it.
    asio::async_write(connection->socket, asio::buffer(connection->writing),
                      [this, connection](const std::error_code& error, size_t /*size*/) {
                        if (error) return;
                        connection->writing.clear();
                        write(connection);
                      });
  }

  const Options options_;
  asio::io_context io_;
  // Makes poll() wait even when there is no connection.
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  tcp::resolver resolver_{io_};
  tcp::acceptor acceptor_{io_};
  size_t max_pending_ = 0;
  steady_clock::time_point next_accept_ = steady_clock::time_point::max();
  size_t next_address_ = 0;
  Id next_id_ = 0;
  std::map<Id, ConnectionPtr> connections_;
  std::vector<Event> events_;
};

}  // namespace

std::unique_ptr<Connections> Connections::create(Options options) {
  return std::make_unique<AsioConnections>(std::move(options));
}

}  // namespace farspan
