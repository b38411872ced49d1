#pragma once

#include <map>
#include <set>
#include <string>

#include "sites/star/central_model.h"
#include "sites/star/roster.h"

namespace farspan::star {

// One round at the coordinator. It adds a fragment as soon as every site has sent it, in fp32 and
// in the order of the sites' names, and sends the sum at once. It keeps the updates, so that it can
// start again if a site comes, goes or is refused.
class Round {
 public:
  struct Part {
    Announcement announcement;
    Report report;
    bool is_refused = false;  // it was not finite
  };

  // The references must outlive this.
  Round(Roster& roster, const CentralModel& model, const CentralSpec& spec, int min_sites);

  // Does what the messages so far allow. Returns true once every site's update is in.
  bool advance();

  // The rest is for then.
  std::map<std::string, Part> parts() const;
  // Whether so many updates were refused that too few are left. There is no sum then.
  bool is_spoilt() const { return std::ssize(updates_) - std::ssize(refused_) < min_sites_; }
  RoundSum take_sum();

 private:
  void restart();
  void call_the_others();
  bool has_arrived(size_t fragment) const;
  std::map<std::string, double> weights() const;
  void add_next_fragment();

  Roster& roster_;
  const CentralModel& model_;
  const CentralSpec& spec_;
  int min_sites_;
  int64_t version_ = -1;
  std::map<std::string, const UpdateReader*> updates_;
  std::set<std::string> refused_;
  bool has_called_ = false;
  std::vector<std::string> sums_;
};

}  // namespace farspan::star
