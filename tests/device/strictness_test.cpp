// The test GPU catches what it is meant to.
#include "device/test_gpu.h"
#include "engine/training.h"
#include "ops/kernel_check.h"

namespace farspan::test_gpu {
namespace {

using testing::Contains;
using testing::IsEmpty;

class GpuStrictness : public TrainingTest {
 protected:
  void TearDown() override {
    omit(Omission::kNothing);
    TrainingTest::TearDown();
  }

  std::vector<std::string> races_without(Omission omission, const std::string& flags) const {
    omit(omission);
    train({2, flags + " --micro-batch 2", kLargeLayers});
    return take_races();
  }

  const c10::Device device_{kType, 0};
};

TEST_F(GpuStrictness, RefusesTensorsOfDifferentDevices) {
  const at::Tensor values = at::ones({3}, device_);
  EXPECT_EQ(values.add(at::ones({})).sum().item<float>(), 6);
  for (const c10::Device other : {c10::Device(c10::kCPU), c10::Device(kType, 1)}) {
    EXPECT_THAT([&] { values.index_select(0, at::zeros({1}, at::dtype(at::kLong).device(other))); },
                testing::ThrowsMessage<c10::Error>(HasSubstr("different devices")));
  }
}

TEST_F(GpuStrictness, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor values = at::ones({3}, device_);
  const volatile float* first = values.const_data_ptr<float>();
  EXPECT_EXIT(std::exit(static_cast<int>(*first)), testing::KilledBySignal(SIGSEGV), "");
}

TEST_F(GpuStrictness, CatchesADeletedWaitForAnEvent) {
  for (const char* flags : {"--zero 0", "--zero 3 --wire 8bit", "--tp 2"}) {
    EXPECT_THAT(races_without(Omission::kNothing, flags), IsEmpty()) << flags;
    for (const Omission omission : {Omission::kWaitsOfWorkers, Omission::kWaitsOfCompute})
      EXPECT_THAT(races_without(omission, flags), Contains(HasSubstr("does not wait"))) << flags;
  }
}

TEST_F(GpuStrictness, CatchesADeletedRecordStream) {
  for (const auto& [flags, user] :
       {std::pair{"--zero 2", "a collective"}, {"--zero 3 --wire 8bit", "encode"}}) {
    EXPECT_THAT(races_without(Omission::kRecordStream, flags),
                Contains(HasSubstr(fmt::format("may reuse memory before {}", user))));
  }
}

TEST_F(GpuStrictness, CatchesCollectivesThatMayLaunchInEitherOrder) {
  const Cluster cluster(2);
  cluster.use(*gpus);
  cluster.run([](const Rank& rank) {
    const at::Tensor values = at::ones({4}, rank.context.device());
    CommWorker first(rank.context);
    CommWorker second(rank.context);
    for (CommWorker* worker : {&first, &second}) {
      const Group group = rank.make_group(worker == &first ? "first" : "second", {0, 1},
                                          GroupUse::kDeviceCollectives);
      const Work work = worker->submit("sum", [&] { group.nccl_all_reduce(values.clone()); });
      while (!work.done()) std::this_thread::yield();
    }
    values.cpu();
  });
  EXPECT_THAT(take_races(),
              Contains(testing::ContainsRegex("a collective .* does not wait for a collective")));
}

TEST_F(GpuStrictness, KernelsAndTheirTwinsPassTheStartUpCheckWithoutLeavingTheDevice) {
  EXPECT_NO_THROW(check_kernels(device_));
  const Kernels twins;
  EXPECT_THAT(wrong_fused_kernels(twins, device_),
              Each(HasSubstr("bf16")));  // they round after every operator
}

}  // namespace
}  // namespace farspan::test_gpu
