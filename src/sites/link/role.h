#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace farspan {

// An edge dials its cloud, and each member of a star dials the coordinator. In TLS's terms, the
// one that dials is the client.
enum class SiteRole : uint8_t { kEdge, kCloud, kMember, kCoordinator };

// How messages speak of a role.
struct RoleFacts {
  bool dials;
  const char* name;
  const char* peer;
  const char* flag;      // that gives the address
  const char* key_file;  // as farspan keygen names it
};

constexpr RoleFacts facts_of(SiteRole role) {
  constexpr std::array<RoleFacts, 4> kRoles{{
      {true, "edge", "cloud", "--cloud", "edge.pem"},
      {false, "cloud", "edge", "--listen", "cloud.pem"},
      {true, "site", "coordinator", "--join", "its own NAME.pem"},
      {false, "coordinator", "site", "--listen", "coordinator.pem"},
  }};
  return kRoles[static_cast<size_t>(role)];
}

}  // namespace farspan
