#pragma once

#include <memory>
#include <string>

#include "net/connections.h"

namespace farspan {

// An HTTP proxy. It only carries the link's TLS, and cannot read it.
struct Proxy {
  Endpoint address;
  std::string credentials;  // USER:PASSWORD for Basic authentication, or empty

  // Reads http://[USER:PASSWORD@]HOST[:PORT]. Throws an InputError that shows no password.
  static Proxy parse(const std::string& url);
};

// A transport that asks the proxy to CONNECT to `target`, and then acts as `inner` does.
std::unique_ptr<Transport> tunnel_through(const Proxy& proxy, const Endpoint& target,
                                          std::unique_ptr<Transport> inner);

}  // namespace farspan
