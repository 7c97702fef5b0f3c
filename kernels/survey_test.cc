#include "kernels/survey.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <set>

#include "kernels/testing/backends.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::Question;
using kernels::QuestionKind;
using ::testing::ElementsAre;

class Survey : public OnEachBackend {
 protected:
  static std::vector<uint64_t> run(DeviceMemory& memory, const std::vector<Question>& questions) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(questions);
    uint64_t* answers = memory.hold(std::vector<uint64_t>(questions.size()));
    backend().survey({.questions = memory.hold(questions),
                      .chunks = memory.hold(chunks),
                      .question_count = static_cast<int32_t>(questions.size()),
                      .chunk_count = static_cast<int32_t>(chunks.size()),
                      .answers = answers},
                     {});
    return memory.read(answers, std::ssize(questions));
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Survey);

TEST_P(Survey, SumsEveryWordOnce) {
  DeviceMemory memory(backend());
  std::vector<Question> questions;
  std::vector<uint64_t> expected;
  for (const int64_t size : {0, 1, 31, 33, 129, kernels::kChunkSize, kernels::kChunkSize + 1, 20011}) {
    std::vector<uint32_t> words(size);
    std::iota(words.begin(), words.end(), 1);
    questions.push_back({.words = memory.hold(words, 1), .size = size});
    expected.push_back(size * (size + 1) / 2);
  }
  EXPECT_EQ(run(memory, questions), expected);
}

TEST_P(Survey, CountsTheWordsThatDifferInEachWidth) {
  DeviceMemory memory(backend());
  std::vector<uint8_t> bytes(80000);
  const uint8_t* before = memory.hold(bytes);
  for (const size_t place : {0, 1, 2, 4, 79999}) bytes[place] = 1;
  std::vector<Question> questions;
  for (const int32_t width : {1, 2, 4, 8})
    questions.push_back({memory.hold(bytes), before, 80000 / width, QuestionKind::kDifferences, width});
  EXPECT_THAT(run(memory, questions), ElementsAre(5, 4, 3, 2));
}

TEST_P(Survey, CountsInfinitiesAndNans) {
  DeviceMemory memory(backend());
  const float* values = memory.hold(std::vector<float>{0, NAN, 3e38F, -INFINITY, 1e-45F, INFINITY});
  EXPECT_THAT(run(memory, {{values, nullptr, 6, QuestionKind::kNonFinite, 4, 0x7F800000}}), ElementsAre(3));
}

TEST_P(Survey, HashesTellOrdersApart) {
  DeviceMemory memory(backend());
  std::vector<Question> questions;
  std::vector<uint8_t> words = {0, 0, 0, 1, 1, 1};
  do {
    questions.push_back({memory.hold(words), nullptr, 6, QuestionKind::kHash, 1});
  } while (std::ranges::next_permutation(words).found);
  // Three zeros give the sum of SplitMix64's first three numbers from the seed 0.
  questions.push_back({memory.hold(words), nullptr, 3, QuestionKind::kHash, 1});
  const std::vector<uint64_t> hashes = run(memory, questions);
  EXPECT_EQ(std::set(hashes.begin(), hashes.end()).size(), 21);
  EXPECT_EQ(hashes.back(), 0xE220A8397B1DCDAFU + 0x6E789E6AA1B965F4U + 0x06C45D188009454FU);
}

}  // namespace
}  // namespace ampguard::testing
