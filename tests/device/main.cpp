// Runs the engine's tests of training on the test GPU, with NCCL or with `--staged` without it.
#include "device/test_gpu.h"
#include "engine/training.h"

namespace {

struct RaceListener : testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    const std::vector<std::string> races = farspan::test_gpu::take_races();
    EXPECT_THAT(std::set(races.begin(), races.end()), testing::IsEmpty());
  }
};

}  // namespace

int main(int count, char** words) {
  testing::InitGoogleTest(&count, words);
  const bool is_staged = count > 1 && std::string_view(words[1]) == "--staged";
  farspan::test_gpu::install();
  farspan::TrainingTest::gpus = &farspan::test_gpu::gpus(/*with_nccl=*/!is_staged);
  testing::UnitTest::GetInstance()->listeners().Append(new RaceListener());
  return RUN_ALL_TESTS();
}
