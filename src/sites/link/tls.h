#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "net/connections.h"
#include "sites/link/key_file.h"
#include "sites/link/openssl.h"

// Mutually authenticated TLS 1.3. OpenSSL works on memory buffers here, and never sees a socket.

namespace farspan::protocol {

class TlsContext {
 public:
  // Unless `key` trusts the server's own certificate, a client demands that it names `server_host`.
  // Throws InputError.
  TlsContext(const fs::path& key, SiteRole site, std::string server_host);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;

  bool key_is_exposed() const { return file_.exposed; }
  // Its connections fail when they next carry anything.
  void retire() { retired_ = true; }

 private:
  friend class TlsTransport;
  static int verify(X509_STORE_CTX* store, void* context);

  bool dials_;
  bool retired_ = false;
  std::string server_host_;
  KeyFile file_;
  Owned<SSL_CTX> context_;
};

// One connection's TLS state.
class TlsTransport : public Transport {
 public:
  explicit TlsTransport(const TlsContext& context);

  bool established() const override { return established_; }
  PeerIdentity peer() const override;
  std::optional<Failure> decode(std::string_view wire, std::string& data,
                                std::string& reply) override;
  std::optional<Failure> encode(std::string_view data, std::string& wire) override;

 private:
  std::optional<Failure> check_trust() const;
  Failure explain(int status) const;
  void take_output(std::string& wire);

  const TlsContext& context_;
  Owned<SSL> ssl_;
  bool established_ = false;
};

}  // namespace farspan::protocol
