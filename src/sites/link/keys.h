#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "sites/link/role.h"

// Key files are readable by their owner only. Each holds its site's private key and certificate,
// and then the certificates that it trusts. Errors in the request are InputError, and leave the
// folder as it was. A key lasts for `days`, or for ever if that is 0.
namespace farspan {

// Writes edge.pem and cloud.pem, and replaces neither.
void make_keys(const fs::path& folder, double days = 0);

struct SiteKeyChanges {
  std::vector<std::string> added;      // each gets NAME.pem, which must not exist
  std::vector<std::string> withdrawn;  // before any is added, so a name may be in both
  double days = 0;
};

// Changes which sites coordinator.pem trusts, and first makes that file if there is none. Returns
// the names that it now trusts.
std::vector<std::string> change_site_keys(const fs::path& folder, const SiteKeyChanges& changes);

// That of the file's own certificate, as its peers log it.
std::string key_fingerprint(const fs::path& file);

// Throws InputError, with the cause, unless `file` can be the key of `site`.
void check_key(const fs::path& file, SiteRole site);

}  // namespace farspan
