#include "sites/link/tls.h"

#include <algorithm>
#include <array>
#include <utility>

namespace farspan::protocol {
namespace {

// The alerts by which a peer says that it does not accept our certificate.
constexpr std::array kRejections = {SSL_AD_BAD_CERTIFICATE,     SSL_AD_UNSUPPORTED_CERTIFICATE,
                                    SSL_AD_CERTIFICATE_REVOKED, SSL_AD_CERTIFICATE_EXPIRED,
                                    SSL_AD_CERTIFICATE_UNKNOWN, SSL_AD_UNKNOWN_CA,
                                    SSL_AD_DECRYPT_ERROR,       SSL_AD_CERTIFICATE_REQUIRED};

}  // namespace

TlsContext::TlsContext(const fs::path& key, SiteRole site, std::string server_host)
    : dials_(facts_of(site).dials),
      server_host_(std::move(server_host)),
      file_(read_key_file(key, site)),
      context_(own(SSL_CTX_new(TLS_method()))) {
  SSL_CTX* context = context_.get();
  ensure(SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1);
  // TLS resumption is off, so that every connection must present its certificate.
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  ensure(SSL_CTX_set_num_tickets(context, 0) == 1);
  SSL_CTX_set_mode(context, SSL_MODE_NO_AUTO_CHAIN);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_cert_verify_callback(context, verify, this);

  // The system's authorities are never loaded, and what is trusted need not be a root.
  X509_STORE* store = SSL_CTX_get_cert_store(context);
  ensure(X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN) == 1);
  for (const Owned<X509>& trusted : file_.trusted) {
    ensure(X509_STORE_add_cert(store, trusted.get()) == 1);
  }
  bool usable = SSL_CTX_use_certificate(context, file_.chain.front().get()) == 1 &&
                SSL_CTX_use_PrivateKey(context, file_.key.get()) == 1;
  for (size_t i = 1; usable && i < file_.chain.size(); ++i) {
    usable = SSL_CTX_add1_chain_cert(context, file_.chain[i].get()) == 1;
  }
  if (!usable) {
    throw InputError("--key {} cannot be used for TLS ({}); make new keys with `farspan keygen`",
                     key.string(), take_openssl_error());
  }
}

int TlsContext::verify(X509_STORE_CTX* store, void* context) {
  const auto& self = *static_cast<const TlsContext*>(context);
  const X509* presented = X509_STORE_CTX_get0_cert(store);
  const bool pinned = std::ranges::any_of(self.file_.trusted, [&](const auto& trusted) {
    return X509_cmp(trusted.get(), presented) == 0;
  });
  if (self.dials_ && !pinned) {
    X509_VERIFY_PARAM* rules = X509_STORE_CTX_get0_param(store);
    const char* host = self.server_host_.c_str();
    // An empty name would turn the check off.
    if (self.server_host_.empty() || (X509_VERIFY_PARAM_set1_ip_asc(rules, host) != 1 &&
                                      X509_VERIFY_PARAM_set1_host(rules, host, 0) != 1)) {
      X509_STORE_CTX_set_error(store, X509_V_ERR_HOSTNAME_MISMATCH);
      return 0;
    }
  }
  return X509_verify_cert(store) == 1 ? 1 : 0;
}

TlsTransport::TlsTransport(const TlsContext& context)
    : context_(context), ssl_(own(SSL_new(context.context_.get()))) {
  SSL_set0_rbio(ssl_.get(), own(BIO_new(BIO_s_mem())).release());
  SSL_set0_wbio(ssl_.get(), own(BIO_new(BIO_s_mem())).release());
  if (context.dials_) {
    // Gateways route by this name (SNI), which may not be an IP address.
    const std::string& host = context.server_host_;
    if (!host.empty() && !is_ip_address(host)) SSL_set_tlsext_host_name(ssl_.get(), host.c_str());
    SSL_set_connect_state(ssl_.get());
  } else {
    SSL_set_accept_state(ssl_.get());
  }
}

PeerIdentity TlsTransport::peer() const {
  const X509* certificate = SSL_get0_peer_certificate(ssl_.get());
  return {name_of(certificate), fingerprint_of(certificate)};
}

// A connection may outlive the trust that began it. The next one's handshake then decides.
std::optional<Transport::Failure> TlsTransport::check_trust() const {
  if (context_.retired_) return Failure{"the key file has changed"};
  const X509* certificate = established_ ? SSL_get0_peer_certificate(ssl_.get()) : nullptr;
  if (certificate != nullptr && X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
    return Failure{"its certificate has expired"};
  return std::nullopt;
}

std::optional<Transport::Failure> TlsTransport::decode(std::string_view wire, std::string& data,
                                                       std::string& reply) {
  if (auto failure = check_trust()) return failure;
  ERR_clear_error();
  size_t size = 0;
  ensure(wire.empty() ||
         BIO_write_ex(SSL_get_rbio(ssl_.get()), wire.data(), wire.size(), &size) == 1);
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
  while (SSL_read_ex(ssl_.get(), record.data(), record.size(), &size) == 1) {
    data.append(record.data(), size);
  }
  established_ = established_ || !data.empty() || SSL_is_init_finished(ssl_.get()) == 1;
  const int status = SSL_get_error(ssl_.get(), 0);
  take_output(reply);
  if (status != SSL_ERROR_WANT_READ) return explain(status);
  return std::nullopt;
}

std::optional<Transport::Failure> TlsTransport::encode(std::string_view data, std::string& wire) {
  if (auto failure = check_trust()) return failure;
  ERR_clear_error();
  size_t size = 0;
  const int result = SSL_write_ex(ssl_.get(), data.data(), data.size(), &size);
  const int status = SSL_get_error(ssl_.get(), result);
  take_output(wire);
  if (status != SSL_ERROR_NONE) return explain(status);
  return std::nullopt;
}

Transport::Failure TlsTransport::explain(int status) const {
  if (status == SSL_ERROR_ZERO_RETURN) return {"it closed the connection"};
  const int alert = ERR_GET_REASON(ERR_peek_error()) - SSL_AD_REASON_OFFSET;
  const std::string cause = take_openssl_error();
  if (const long result = SSL_get_verify_result(ssl_.get()); result != X509_V_OK) {
    return {fmt::format("its certificate is not trusted here ({})",
                        X509_verify_cert_error_string(result)),
            Failure::Cause::kRejected};
  }
  if (std::ranges::find(kRejections, alert) != kRejections.end()) {
    return {fmt::format("it does not trust this site's certificate ({})", cause),
            Failure::Cause::kRejected};
  }
  return {fmt::format("TLS 1.3 failed ({})", cause)};
}

void TlsTransport::take_output(std::string& wire) {
  BIO* output = SSL_get_wbio(ssl_.get());
  size_t size = BIO_ctrl_pending(output);
  wire.resize(wire.size() + size);
  ensure(size == 0 || BIO_read_ex(output, &wire[wire.size() - size], size, &size) == 1);
}

}  // namespace farspan::protocol
