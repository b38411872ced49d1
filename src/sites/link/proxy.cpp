#include "sites/link/proxy.h"

#include <openssl/http.h>

#include <regex>
#include <utility>

#include "base/text.h"
#include "sites/link/openssl.h"

namespace farspan {
namespace {

constexpr size_t kMaxAnswerBytes = 16 << 10;

// A part of a URL, as OpenSSL allocates it.
struct UrlPart {
  char* text = nullptr;
  ~UrlPart() { OPENSSL_free(text); }
};

std::string percent_decoded(const std::string& text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool has_room = text[at] == '%' && at + 2 < text.size();
    const int high = has_room ? OPENSSL_hexchar2int(text[at + 1]) : -1;
    const int low = has_room ? OPENSSL_hexchar2int(text[at + 2]) : -1;
    const bool is_escape = high >= 0 && low >= 0;
    decoded += is_escape ? static_cast<char>(16 * high + low) : text[at];
    if (is_escape) at += 2;
  }
  return decoded;
}

std::string base64(const std::string& text) {
  std::string encoded(4 * (text.size() / 3 + 1) + 1, '\0');
  encoded.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(encoded.data()),
                                 reinterpret_cast<const unsigned char*>(text.data()),
                                 static_cast<int>(text.size())));
  return encoded;
}

class TunnelTransport final : public Transport {
 public:
  TunnelTransport(const Proxy& proxy, const Endpoint& target, std::unique_ptr<Transport> inner)
      : name_("--proxy " + proxy.address.text()),
        request_(fmt::format("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n", target.text())),
        inner_(std::move(inner)) {
    if (!proxy.credentials.empty())
      request_ += fmt::format("Proxy-Authorization: Basic {}\r\n", base64(proxy.credentials));
    request_ += "\r\n";
  }

  bool established() const override { return is_open_ && inner_->established(); }
  PeerIdentity peer() const override { return inner_->peer(); }

  std::optional<Failure> decode(std::string_view wire, std::string& data,
                                std::string& reply) override {
    if (is_open_) return inner_->decode(wire, data, reply);
    reply += std::exchange(request_, "");
    answer_ += wire;
    const size_t end = answer_.find("\r\n\r\n");
    if (end == std::string::npos && answer_.size() <= kMaxAnswerBytes) return std::nullopt;
    if (end == std::string::npos) return Failure{name_ + " does not speak HTTP"};
    if (auto failure = check_status(answer_.substr(0, std::min<size_t>(answer_.find('\r'), 200))))
      return failure;
    is_open_ = true;
    return inner_->decode(std::string_view(answer_).substr(end + 4), data, reply);
  }

  std::optional<Failure> encode(std::string_view data, std::string& wire) override {
    return inner_->encode(data, wire);
  }

 private:
  std::optional<Failure> check_status(const std::string& line) const {
    static const std::regex kStatusLine(R"(HTTP/1\.\d (\d{3})( .*)?)");
    std::smatch parts;
    if (!std::regex_match(line, parts, kStatusLine)) return Failure{name_ + " does not speak HTTP"};
    const int status = std::stoi(parts[1]);
    if (status / 100 == 2) return std::nullopt;
    const std::string answer =
        fmt::format("{} answered {}{}", name_, status, printable(parts.str(2)));
    if (status == 407)
      return Failure{answer + "; give it as http://USER:PASSWORD@HOST:PORT",
                     Failure::Cause::kForbidden};
    if (status == 403 || status == 405)
      return Failure{answer + "; many proxies allow CONNECT only to port 443",
                     Failure::Cause::kForbidden};
    return Failure{answer};  // as when nothing listens there yet
  }

  std::string name_;
  std::string request_;  // until it has been sent
  std::string answer_;
  bool is_open_ = false;
  std::unique_ptr<Transport> inner_;
};

}  // namespace

Proxy Proxy::parse(const std::string& url) {
  UrlPart scheme;
  UrlPart user;
  UrlPart host;
  UrlPart path;
  int port = 0;
  const bool is_url = OSSL_parse_url(url.c_str(), &scheme.text, &user.text, &host.text, nullptr,
                                     &port, &path.text, nullptr, nullptr) == 1;
  ERR_clear_error();
  // A password with a bare @ would be taken for a part of the host.
  if (!is_url || (*scheme.text != '\0' && lower_case(scheme.text) != "http") ||
      *host.text == '\0' || std::string_view(path.text) != "/" ||
      std::string_view(host.text).find('@') != std::string_view::npos) {
    throw InputError(
        "--proxy must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with %40 for an @ "
        "in the password; the link has its own TLS, and uses no https or SOCKS proxy");
  }
  return {parse_endpoint(host.text, std::to_string(port > 0 ? port : 80), "--proxy"),
          percent_decoded(user.text)};
}

std::unique_ptr<Transport> tunnel_through(const Proxy& proxy, const Endpoint& target,
                                          std::unique_ptr<Transport> inner) {
  return std::make_unique<TunnelTransport>(proxy, target, std::move(inner));
}

}  // namespace farspan
