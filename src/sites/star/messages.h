#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sites/link/message.h"

// The messages of a round, and the order in which they may come. docs/protocol.md defines their
// bytes. Whatever reads them throws ProtocolError.
namespace farspan::star {

// What both ends know of every update.
struct UpdateShape {
  std::vector<int64_t> fragment_bytes;
  size_t tensors = 0;
};

// Tells a site where the run is. The coordinator's state follows.
struct StartMessage {
  static constexpr int64_t kBytes = 25;

  int64_t step = 0;
  int64_t updates = 0;
  int64_t samples = 0;  // that this site has given so far
  uint8_t roles = 0;    // how many of the weights, the first moments and the second moments follow
};

// Comes before an update's fragments, so that the coordinator can add each as it arrives.
struct Announcement {
  int64_t tokens = 0;  // supervised
  int64_t steps = 1;
};

struct Report {
  double loss = 0;  // the mean over those tokens
  int64_t samples = 0;
  std::vector<bool> used;  // by tensor: whether it got a gradient
};

struct Verdict {
  int64_t step = 0;  // that the run has reached
  double norm = 0;   // of the sum, or NaN if an update that was not finite has spoilt the round
  bool is_applied = false;
  bool is_refused = false;  // this site's update was not finite
  std::vector<bool> used;   // at any site
};

constexpr int64_t kMostHaltBytes = 2000;

std::string encode(const StartMessage& start);
std::string encode(const Announcement& announcement);
std::string encode(const Report& report);
std::string encode(const Verdict& verdict);
std::string encode_sum(size_t fragment, std::string_view values);

// These take bytes of the right length.
StartMessage decode_start(std::string_view bytes);
Verdict decode_verdict(std::string_view bytes, size_t tensors);

// One site's update, as the coordinator receives it.
struct UpdateReader {
  // `shape` must outlive this. A round has at most `most_steps`.
  UpdateReader(const UpdateShape& shape, int64_t most_steps)
      : shape_(&shape), most_steps_(most_steps) {}

  // take() may be given only a message that these allow. There are none once it is complete.
  std::vector<MessageRule> rules() const;
  void take(Message message);

  std::optional<Announcement> announcement;
  std::vector<std::string> fragments;
  std::optional<Report> report;

 private:
  const UpdateShape* shape_;
  int64_t most_steps_;
};

// The coordinator's answer, as a site receives it. If the set of sites changes during the round,
// the sums start again from the first fragment.
struct AnswerReader {
  explicit AnswerReader(const UpdateShape& shape) : shape_(&shape) {}

  std::vector<MessageRule> rules() const;
  void take(Message message);

  bool is_called = false;  // another site has ended its local steps, so this one should too
  std::vector<std::string> sums;
  std::optional<std::string> verdict;  // checked, for decode_verdict()
  std::optional<std::string> halt;     // why the coordinator has ended the run

 private:
  const UpdateShape* shape_;
};

}  // namespace farspan::star
