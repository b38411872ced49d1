#include "comm/rendezvous.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <future>

#include "engine/support.h"
#include "format/support.h"

namespace farspan {
namespace {

// One rank's. Its backends carry nothing.
class Backends : public BackendFactory {
 public:
  struct Stub : c10d::Backend {
    Stub(int rank, bool for_nccl) : Backend(rank, 2), is_nccl(for_nccl) {}
    // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it
    const std::string getBackendName() const override { return is_nccl ? "nccl2" : "gloo"; }
    void abort() override { is_open = false; }
    void shutdown() override { is_open = false; }

    bool is_nccl;
    bool is_open = true;
  };

  explicit Backends(std::string uuid) : uuid_(std::move(uuid)) {}

  bool has_nccl() override { return true; }
  std::string identify_gpu(c10::Device /*device*/) override { return uuid_; }
  c10::intrusive_ptr<c10d::Backend> make_backend(const BackendOptions& options) override {
    return made_.emplace_back(
        c10::make_intrusive<Stub>(options.rank, options.nccl_device.has_value()));
  }

  int64_t open_communicators() const {
    return std::ranges::count_if(made_,
                                 [](const auto& one) { return one->is_nccl && one->is_open; });
  }

 private:
  std::string uuid_;
  std::vector<c10::intrusive_ptr<Stub>> made_;
};

class TwoRanksMeet : public FolderTest {
 protected:
  struct Gpu {
    c10::DeviceIndex number;
    std::string uuid;
  };
  using Body = std::function<void(Rendezvous&, const Backends&, const std::function<Group()>&)>;

  void meet(const std::array<Gpu, 2>& gpus, const Body& body) const {
    const auto serve = [&](int rank) {
      Backends backends(gpus[rank].uuid);
      Rendezvous rendezvous({.rank = rank, .ranks = 2, .store_file = folder_ / "store"}, backends,
                            std::chrono::seconds(30),
                            [](const AbortDecision& decision) { FAIL() << decision.message; });
      const RankContext context = rendezvous.join({c10::kCUDA, gpus[rank].number});
      body(rendezvous, backends, [&] {
        return rendezvous.make_group(context, "replicas", {0, 1}, GroupUse::kDeviceCollectives);
      });
      rendezvous.watchdog().finish();
    };
    auto second = std::async(std::launch::async, serve, 1);
    serve(0);
    second.get();
  }
};

TEST_F(TwoRanksMeet, GpusOfOneNumberAreToldApartByTheirUuids) {
  meet({Gpu{0, "a"}, {0, "b"}},
       [](Rendezvous& rendezvous, const Backends&, const auto& make_group) {
         EXPECT_TRUE(rendezvous.ranks_have_own_gpus());
         EXPECT_TRUE(make_group().is_nccl_backed());
       });
}

TEST_F(TwoRanksMeet, OneGpuUnderTwoNumbersIsShared) {
  meet({Gpu{0, "a"}, {1, "a"}},
       [](Rendezvous& rendezvous, const Backends&, const auto& make_group) {
         EXPECT_TRUE(rendezvous.ranks_share_a_gpu());
         EXPECT_FALSE(make_group().is_nccl_backed());
       });
}

TEST_F(TwoRanksMeet, AGroupThatIsMadeAgainFreesItsOldCommunicator) {
  meet({Gpu{0, "a"}, {1, "b"}},
       [](Rendezvous& rendezvous, const Backends& backends, const auto& make_group) {
         for (int session = 0; session < 3; ++session) make_group();
         EXPECT_EQ(backends.open_communicators(), 1);
         rendezvous.shut_down();
         EXPECT_EQ(backends.open_communicators(), 0);
       });
}

}  // namespace
}  // namespace farspan
