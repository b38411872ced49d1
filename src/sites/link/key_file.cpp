#include "sites/link/key_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <string>
#include <string_view>

namespace farspan::protocol {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;

[[noreturn]] void reject(const fs::path& path, const std::string& problem) {
  ERR_clear_error();
  throw InputError("--key {} {}", path.string(), problem);
}

[[noreturn]] void reject_layout(const fs::path& path, const std::string& problem) {
  reject(path, problem +
                   "; a key file holds, as PEM, a private key, its certificate and then the "
                   "certificates to trust, as `farspan keygen` writes them");
}

// Text that is wiped from memory when it is destroyed.
struct SecretText {
  std::string text;
  ~SecretText() { OPENSSL_cleanse(text.data(), text.size()); }
};

// A PEM block is decoded but never decrypted, so OpenSSL never asks for a password.
struct PemBlock {
  char* name = nullptr;
  char* header = nullptr;
  unsigned char* data = nullptr;
  long size = 0;

  ~PemBlock() {
    OPENSSL_free(name);
    OPENSSL_free(header);
    OPENSSL_clear_free(data, size);
  }
};

void add_block(KeyFile& file, const PemBlock& block, const fs::path& path) {
  const std::string_view name = block.name;
  const unsigned char* data = block.data;
  if (name == PEM_STRING_X509) {
    if (!file.trusted.emplace_back(d2i_X509(nullptr, &data, block.size))) {
      reject_layout(path, "has a damaged certificate");
    }
  } else if (name == PEM_STRING_PKCS8 ||
             std::string_view(block.header).find("ENCRYPTED") != std::string_view::npos) {
    reject(path,
           "has an encrypted private key, and a job cannot ask for its password; put the output "
           "of `openssl pkey -in FILE` in its place");
  } else if (name.ends_with("PRIVATE KEY")) {
    if (file.key) reject_layout(path, "has two private keys");
    file.key.reset(d2i_AutoPrivateKey(nullptr, &data, block.size));
    if (!file.key) reject_layout(path, "has a private key that is damaged or of an unknown kind");
  }
}

// Leaves every certificate in `trusted`.
KeyFile read_blocks(const fs::path& path) {
  const SecretText content{read_file(path, kMaxFileBytes)};
  const auto in = own(BIO_new_mem_buf(content.text.data(), static_cast<int>(content.text.size())));
  KeyFile file;
  while (true) {
    PemBlock block;
    ERR_clear_error();
    if (PEM_read_bio(in.get(), &block.name, &block.header, &block.data, &block.size) != 1) break;
    add_block(file, block, path);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    reject_layout(path, fmt::format("is damaged or cut short ({})", take_openssl_error()));
  }
  ERR_clear_error();
  return file;
}

bool extends(const std::vector<Owned<X509>>& chain, X509* next) {
  if (chain.empty()) return true;
  return X509_self_signed(next, 0) != 1 && X509_check_issued(next, chain.back().get()) == X509_V_OK;
}

std::string show_time(const ASN1_TIME* time) {
  std::tm parts{};
  ASN1_TIME_to_tm(time, &parts);
  return fmt::format("{}-{:02}-{:02} {:02}:{:02} UTC", parts.tm_year + 1900, parts.tm_mon + 1,
                     parts.tm_mday, parts.tm_hour, parts.tm_min);
}

// Empty for a certificate that is valid now.
std::string date_problem(const Owned<X509>& certificate) {
  const ASN1_TIME* start = X509_get0_notBefore(certificate.get());
  const ASN1_TIME* end = X509_get0_notAfter(certificate.get());
  if (X509_cmp_current_time(end) < 0) return "expired on " + show_time(end);
  if (X509_cmp_current_time(start) > 0) return "is not valid until " + show_time(start);
  return "";
}

void check_dates(const KeyFile& file, const fs::path& path) {
  constexpr std::string_view kRemedy = "renew it, or check this machine's clock";
  for (const Owned<X509>& certificate : file.chain) {
    if (const std::string problem = date_problem(certificate); !problem.empty()) {
      reject(path, fmt::format("has a certificate that {}; {}", problem, kRemedy));
    }
  }
  // A bundle of authorities often holds some that have expired.
  if (std::ranges::none_of(file.trusted, &std::string::empty, date_problem)) {
    reject(path, fmt::format("trusts a certificate that {}; {}", date_problem(file.trusted.front()),
                             kRemedy));
  }
}

}  // namespace

KeyFile parse_key_file(const fs::path& path) {
  KeyFile file = read_blocks(path);
  if (!file.key) reject_layout(path, "has no private key");
  if (file.trusted.empty()) reject_layout(path, "has no certificate");
  while (!file.trusted.empty() && extends(file.chain, file.trusted.front().get())) {
    file.chain.push_back(std::move(file.trusted.front()));
    file.trusted.erase(file.trusted.begin());
  }
  X509* certificate = file.chain.front().get();
  if (X509_check_private_key(certificate, file.key.get()) != 1) {
    reject_layout(path, "has a first certificate that is not its private key's");
  }
  if (file.trusted.empty()) reject_layout(path, "has no certificate to trust");
  return file;
}

KeyFile read_key_file(const fs::path& path, SiteRole site) {
  KeyFile file = parse_key_file(path);
  check_dates(file, path);
  const RoleFacts role = facts_of(site);
  if (X509_check_purpose(file.chain.front().get(),
                         role.dials ? X509_PURPOSE_SSL_CLIENT : X509_PURPOSE_SSL_SERVER, 0) != 1) {
    reject(path, fmt::format("cannot be the {0}'s key: its certificate is not for a TLS {1}; give "
                             "the {0} {2}, or a certificate whose usage includes {1}Auth",
                             role.name, role.dials ? "client" : "server", role.key_file));
  }
  const fs::perms others = fs::perms::group_read | fs::perms::others_read;
  file.exposed = (fs::status(path).permissions() & others) != fs::perms::none;
  return file;
}

std::string fingerprint_of(const X509* certificate) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  ensure(X509_digest(certificate, EVP_sha256(), digest.data(), nullptr) == 1);
  return fmt::format("{:02X}", fmt::join(digest, ":"));
}

std::string name_of(const X509* certificate) {
  std::array<char, 256> text{};
  const int size = X509_NAME_get_text_by_NID(X509_get_subject_name(certificate), NID_commonName,
                                             text.data(), text.size());
  const std::string name(text.data(), std::max(0, size));
  const bool is_plain = std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; });
  return is_plain && !name.empty() ? name : fingerprint_of(certificate);
}

}  // namespace farspan::protocol
