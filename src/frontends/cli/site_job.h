#pragma once

#include <memory>
#include <optional>

#include "frontends/cli/job_inputs.h"
#include "sites/reconnect.h"
#include "sites/site.h"

namespace farspan {

// Nothing for a job at one site. Throws InputError if an address or the proxy is malformed.
std::optional<SiteSpec> site_spec_of(const Options& options);
// Nothing unless the model is split between an edge and a cloud.
std::optional<SiteRole> split_role_of(const Options& options);

// What a site runs in one session.
struct SiteJob {
  JobInputs inputs;  // with the flags that the other site has sent
  Job job;
  std::unique_ptr<Site> site;
};

// Collective; may throw PeerLost. The edge puts its flags in the handshake, and the cloud
// takes them as its own. Throws InputError if the sites cannot work together.
SiteJob agree_on_job(JobInputs inputs, const Peer& peer);

}  // namespace farspan
