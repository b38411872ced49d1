#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "sites/link/openssl.h"
#include "sites/link/role.h"

namespace farspan::protocol {

struct KeyFile {
  Owned<EVP_PKEY> key;
  std::vector<Owned<X509>> chain;  // the key's certificate, then its issuers except a root
  std::vector<Owned<X509>> trusted;
  bool exposed = false;  // users other than the owner can read the file
};

// Throws InputError if a part is missing, has expired or is not for `site`. It never prompts.
KeyFile read_key_file(const fs::path& path, SiteRole site);
// The same, for a file that is to be changed: its dates and its use are not checked.
KeyFile parse_key_file(const fs::path& path);

// The certificate's SHA-256 hash, as `openssl x509 -fingerprint -sha256` shows it.
std::string fingerprint_of(const X509* certificate);
// Its common name if that is printable ASCII, and otherwise its fingerprint.
std::string name_of(const X509* certificate);

}  // namespace farspan::protocol
