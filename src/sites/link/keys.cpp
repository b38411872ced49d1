#include "sites/link/keys.h"

#include <fcntl.h>
#include <openssl/rand.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <regex>
#include <set>
#include <system_error>

#include "base/text.h"
#include "sites/link/openssl.h"
#include "sites/link/tls.h"

namespace farspan {
namespace {

using protocol::ensure;
using protocol::own;
using protocol::Owned;

// Each site pins the other's certificate, so a wrong clock must do no harm unless the user asks for
// an expiry. The end date is RFC 5280's "no expiry".
constexpr const char* kValidFrom = "19700101000000Z";
constexpr const char* kValidUntil = "99991231235959Z";

using protocol::KeyFile;

constexpr const char* kCoordinatorName = "coordinator";

void add_extension(X509* certificate, int nid, const char* value) {
  const auto extension = own(X509V3_EXT_conf_nid(nullptr, nullptr, nid, value));
  ensure(X509_add_ext(certificate, extension.get(), -1) == 1);
}

void add_name(X509_NAME* subject, int nid, const std::string& value) {
  ensure(X509_NAME_add_entry_by_NID(subject, nid, MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>(value.c_str()), -1, -1,
                                    0) == 1);
}

// A key with a self-signed certificate, which trusts nobody yet.
KeyFile make_identity(const std::string& name, const char* usage, double days) {
  KeyFile identity{own(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"))};
  X509* certificate = identity.chain.emplace_back(own(X509_new())).get();
  uint64_t serial = 0;
  ensure(RAND_bytes(reinterpret_cast<unsigned char*>(&serial), sizeof serial) == 1);
  // OpenSSL finds a trusted certificate by its subject, so no two may have the same.
  X509_NAME* subject = X509_get_subject_name(certificate);
  add_name(subject, NID_organizationalUnitName, fmt::format("farspan {:016x}", serial));
  add_name(subject, NID_commonName, name);
  ensure(X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial) == 1 &&
         X509_set_issuer_name(certificate, subject) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), kValidFrom) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), kValidUntil) == 1 &&
         X509_set_pubkey(certificate, identity.key.get()) == 1);
  if (days > 0)
    ensure(X509_gmtime_adj(X509_getm_notAfter(certificate), std::lround(days * 86400)) != nullptr);
  add_extension(certificate, NID_basic_constraints, "critical,CA:FALSE");
  add_extension(certificate, NID_key_usage, "critical,digitalSignature");
  add_extension(certificate, NID_ext_key_usage, usage);
  ensure(X509_sign(certificate, identity.key.get(), nullptr) > 0);
  return identity;
}

void trust(KeyFile& file, const KeyFile& peer) {
  file.trusted.push_back(own(X509_dup(peer.chain.front().get())));
}

InputError already_there(const fs::path& path) {
  return InputError("{} exists, and a key is never replaced; remove it, or choose another --out",
                    path.string());
}

// Leaves no file if it fails.
void write_key_file(const fs::path& path, const KeyFile& file) {
  const auto text = own(BIO_new(BIO_s_secmem()));
  ensure(PEM_write_bio_PrivateKey(text.get(), file.key.get(), nullptr, nullptr, 0, nullptr,
                                  nullptr) == 1);
  for (const auto* certificates : {&file.chain, &file.trusted}) {
    for (const Owned<X509>& certificate : *certificates)
      ensure(PEM_write_bio_X509(text.get(), certificate.get()) == 1);
  }
  char* data = nullptr;
  const long size = BIO_get_mem_data(text.get(), &data);

  const int descriptor =
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor < 0 && errno == EEXIST) throw already_there(path);
  errno = descriptor < 0 ? errno : ENOSPC;  // the cause of a short write, which sets none
  const bool written =
      descriptor >= 0 && ::write(descriptor, data, size) == size && ::fsync(descriptor) == 0;
  const int cause = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (written) return;
  if (descriptor >= 0) ::unlink(path.c_str());
  throw Error("cannot write {}: {}", path.string(), std::generic_category().message(cause));
}

using KeyFiles = std::vector<std::pair<fs::path, KeyFile>>;

// Writes all or none, since some keys without the others are of no use.
void write_key_files(const KeyFiles& files) {
  size_t written = 0;
  try {
    for (; written < files.size(); ++written)
      write_key_file(files[written].first, files[written].second);
  } catch (const Error&) {
    while (written > 0) ::unlink(files[--written].first.c_str());
    throw;
  }
}

// A name becomes a file's, and appears in logs and metrics.
void check_site_names(const std::vector<std::string>& names) {
  static const std::regex kName("[A-Za-z0-9][A-Za-z0-9._-]{0,63}");
  std::set<std::string> seen;
  for (const std::string& name : names) {
    if (!std::regex_match(name, kName) || lower_case(name) == kCoordinatorName) {
      throw InputError(
          "--sites has the name '{}'; a name starts with a letter or a digit, has up to 64 of "
          "those, dots, dashes and underscores, and is not '{}'",
          printable(name), kCoordinatorName);
    }
    if (!seen.insert(lower_case(name)).second) throw InputError("--sites names {} twice", name);
  }
}

std::vector<std::string> trusted_names(const KeyFile& file) {
  std::vector<std::string> names;
  names.reserve(file.trusted.size());
  for (const Owned<X509>& trusted : file.trusted) names.push_back(protocol::name_of(trusted.get()));
  return names;
}

void withdraw(KeyFile& coordinator, const std::string& name, const fs::path& path) {
  const std::vector<std::string> names = trusted_names(coordinator);
  const auto is_named = [&](const auto& trusted) {
    return protocol::name_of(trusted.get()) == name;
  };
  if (std::erase_if(coordinator.trusted, is_named) > 0) return;
  throw InputError("--withdraw names '{}', but {} trusts {}", printable(name), path.string(),
                   names.empty() ? "no other site" : "only " + show_list(names, "and"));
}

}  // namespace

void make_keys(const fs::path& folder, double days) {
  KeyFiles files;
  files.emplace_back(folder / "edge.pem", make_identity("edge", "clientAuth", days));
  files.emplace_back(folder / "cloud.pem", make_identity("cloud", "serverAuth", days));
  trust(files[0].second, files[1].second);
  trust(files[1].second, files[0].second);
  make_folder(folder);
  write_key_files(files);
  sync_folder(folder);
}

std::vector<std::string> change_site_keys(const fs::path& folder, const SiteKeyChanges& changes) {
  check_site_names(changes.added);
  const fs::path path = folder / fmt::format("{}.pem", kCoordinatorName);
  if (!fs::exists(path) && !changes.withdrawn.empty())
    throw InputError("--withdraw needs {}; give the folder that has it as --out", path.string());
  // The coordinator's own key does not expire, since it must outlast those that are added later.
  KeyFile coordinator = fs::exists(path) ? protocol::parse_key_file(path)
                                         : make_identity(kCoordinatorName, "serverAuth", 0);
  for (const std::string& name : changes.withdrawn) withdraw(coordinator, name, path);

  KeyFiles files;
  for (const std::string& name : changes.added) {
    if (std::ranges::count(trusted_names(coordinator), name) > 0) {
      throw InputError("{0} trusts a key for {1} already; to replace it, add --withdraw {1}",
                       path.string(), name);
    }
    KeyFile site = make_identity(name, "clientAuth", changes.days);
    trust(site, coordinator);
    trust(coordinator, site);
    files.emplace_back(folder / (name + ".pem"), std::move(site));
  }
  const std::vector<std::string> names = trusted_names(coordinator);
  if (names.empty())
    throw InputError(
        "--withdraw would leave {} with no site; stop the coordinator, and delete the file instead",
        path.string());

  // A running coordinator follows its file, and must never see a part of it.
  const fs::path draft = path.string() + ".new";
  files.emplace_back(draft, std::move(coordinator));
  make_folder(folder);
  fs::remove(draft);
  write_key_files(files);
  fs::rename(draft, path);
  sync_folder(folder);
  return names;
}

std::string key_fingerprint(const fs::path& file) {
  return protocol::fingerprint_of(protocol::parse_key_file(file).chain.front().get());
}

void check_key(const fs::path& file, SiteRole site) {
  const protocol::TlsContext context(file, site, "");
}

}  // namespace farspan
