#pragma once

#include <gmock/gmock.h>

#include <future>
#include <mutex>
#include <random>
#include <thread>

#include "format/support.h"
#include "net/support.h"
#include "sites/link/keys.h"
#include "sites/link/site_link.h"

namespace farspan {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kAnySize = int64_t{1} << 30;

template <typename Action>
auto in_background(Action action) {
  return std::async(std::launch::async, std::move(action));
}

inline std::string noise(size_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(size / 8 + 1);
  for (uint64_t& word : words) word = random();
  return {reinterpret_cast<const char*>(words.data()), size};
}

inline std::string next_handshake(SiteLink& link) {
  return link.receive(MessageKind::kHandshake, 0, kAnySize);
}

inline void connect_sites(SiteLink& first, SiteLink& second) {
  auto connected = in_background([&] { first.await_peer(); });
  second.await_peer();
  connected.get();
}

inline void expect_exchange(SiteLink& first, SiteLink& second, const std::string& text = "hello") {
  first.send(MessageKind::kHandshake, text);
  second.send(MessageKind::kHandshake, text + " too");
  EXPECT_EQ(next_handshake(second), text);
  EXPECT_EQ(next_handshake(first), text + " too");
}

// Has a pair of keys, and one log for all its links.
class LinkTest : public FolderTest {
 protected:
  void SetUp() override {
    FolderTest::SetUp();
    make_keys(folder_);
  }

  SiteLink::Settings cloud_settings(uint16_t port = 0) {
    return {.site = SiteRole::kCloud,
            .address = {"127.0.0.1", port},
            .key = folder_ / "cloud.pem",
            .timeout = kHang,
            .activity = std::make_shared<Activity>(),
            .log =
                [this](const std::string& line) {
                  const std::scoped_lock lock(mutex_);
                  log_ += line + "\n";
                },
            .heartbeat = 20ms,
            .patience = kHang};
  }

  SiteLink::Settings edge_settings(uint16_t port) {
    SiteLink::Settings settings = cloud_settings(port);
    settings.site = SiteRole::kEdge;
    settings.key = folder_ / "edge.pem";
    return settings;
  }

  int times_logged(const std::string& text) {
    const std::scoped_lock lock(mutex_);
    int times = 0;
    for (size_t at = log_.find(text); at != std::string::npos; at = log_.find(text, at + 1))
      ++times;
    return times;
  }

  testing::AssertionResult logs(const std::string& text) {
    if (eventually([&] { return times_logged(text) > 0; })) return testing::AssertionSuccess();
    const std::scoped_lock lock(mutex_);
    return testing::AssertionFailure() << "the log is:\n" << log_;
  }

 private:
  std::mutex mutex_;
  std::string log_;
};

}  // namespace farspan
