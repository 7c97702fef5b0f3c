#include "ampguard/io/checkpoint_file.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <torch/types.h>

#include <csignal>
#include <future>
#include <nlohmann/json.hpp>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

class CheckpointFile : public ::testing::Test {
 protected:
  CheckpointFile() { write_checkpoint(path, older); }

  std::string refusal_of(const std::string& bytes) const {
    std::ofstream(scratch / "bad", std::ios::binary) << bytes;
    try {
      read_checkpoint(scratch / "bad");
    } catch (const CheckpointError& error) {
      return error.what();
    }
    return "accepted";
  }

  // Edits the header and corrects its length, which a bit flip would not do.
  std::string with_header_text(const std::string& from, const std::string& to) const {
    std::string bytes = contents_of(path);
    bytes.replace(bytes.find(from), from.size(), to);
    uint64_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof(length));
    length += to.size() - from.size();
    std::memcpy(bytes.data(), &length, sizeof(length));
    return bytes;
  }

  Scratch scratch;
  std::filesystem::path path = scratch / "run.safetensors";
  NamedTensors older = {{"weight", torch::arange(6, at::kFloat).view({2, 3})}, {"flag", torch::tensor({true, false})}};
  NamedTensors newer = {{"weight", torch::ones({3, 5})}};
};

TEST_F(CheckpointFile, KeepsNamesTypesAndValues) {
  NamedTensors tensors = {{"a \"quoted\"\\\n name, é", torch::tensor(NAN)},
                          {"empty", torch::ones({0, 3})},
                          {"transposed", torch::randn({3, 2}).t()}};
  for (const at::ScalarType type : {at::kByte, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kBool}) {
    tensors.insert(c10::toString(type), torch::arange(3).to(type));
  }
  write_checkpoint(path, tensors);
  const NamedTensors read = read_checkpoint(path);
  EXPECT_TENSORS(read, tensors);
  for (const auto& item : tensors) EXPECT_EQ(read[item.key()].scalar_type(), item->scalar_type());
}

TEST_F(CheckpointFile, RefusesEveryTruncationAndEveryFlippedBit) {
  const std::string whole = contents_of(path);
  ASSERT_EQ(refusal_of(whole), "accepted");
  EXPECT_THAT(refusal_of(whole + "x"), ::testing::HasSubstr("bad: it is corrupt"));
  for (size_t at = 0; at < whole.size(); ++at) {
    ASSERT_THAT(refusal_of(whole.substr(0, at)), ::testing::HasSubstr("bad: it is truncated")) << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = whole;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      ASSERT_THAT(refusal_of(flipped), ::testing::HasSubstr("cannot read")) << at << " " << bit;
    }
  }
}

TEST_F(CheckpointFile, RefusesANewerFileAndSizesThatWouldExhaustMemory) {
  using ::testing::HasSubstr;
  EXPECT_THAT(refusal_of(with_header_text(R"("ampguard":"2")", R"("ampguard":"3")")), HasSubstr("format version 3"));
  EXPECT_THAT(refusal_of(with_header_text("[2,3]", "[2000000,3000000]")), HasSubstr("'weight' disagree"));
  EXPECT_THAT(refusal_of(with_header_text("[2,3]", "[4294967296,4294967296]")), HasSubstr("'weight' disagree"));
  EXPECT_THAT(refusal_of(with_header_text(R"([2],"data_offsets":[24,26])",
                                          R"([900000000000],"data_offsets":[24,900000000024])")),
              HasSubstr("truncated"));
  EXPECT_THAT(refusal_of(std::string(64, '\x7f')), HasSubstr("not a checkpoint"));
  EXPECT_ERROR("no such file", read_checkpoint(scratch / "missing"));
}

// A limit on the size of files stops a process at an exact byte: by killing it, or else as a full disk does.
TEST_F(CheckpointFile, SurvivesAKillOrAFullDiskAtAnyPointOfASave) {
  write_checkpoint(scratch / "measured", newer);
  const auto size = std::filesystem::file_size(scratch / "measured");
  std::filesystem::remove(scratch / "measured");
  for (const bool killed : {false, true}) {
    for (rlim_t limit = 0; limit < size; limit += 3) {
      const pid_t child = fork();
      if (child == 0) {
        const rlimit bytes{limit, limit};
        setrlimit(RLIMIT_FSIZE, &bytes);
        signal(SIGXFSZ, killed ? +[](int /*signal*/) { raise(SIGKILL); } : SIG_IGN);
        _exit(error_from([&] { write_checkpoint(path, newer); }).find("cannot write") != std::string::npos ? 7 : 0);
      }
      int status = 0;
      waitpid(child, &status, 0);
      ASSERT_TRUE(killed ? WIFSIGNALED(status) : WEXITSTATUS(status) == 7) << limit;
      EXPECT_TENSORS(read_checkpoint(path), older);
    }
    EXPECT_EQ(scratch.file_count(), killed ? 2 : 1);
  }
  write_checkpoint(path, newer);
  EXPECT_EQ(scratch.file_count(), 1);
  EXPECT_ERROR("cannot write", write_checkpoint(scratch / "no/such/folder", newer));
}

TEST_F(CheckpointFile, KeepsANameThatIsNotTextInAHeaderThatIsJson) {
  const NamedTensors tensors = {{"caf\xE9", torch::ones({1})}, {"é", torch::zeros({1})}};
  write_checkpoint(path, tensors);
  EXPECT_TENSORS(read_checkpoint(path), tensors);
  const std::string bytes = contents_of(path);
  EXPECT_TRUE(nlohmann::json::accept(bytes.substr(8, bytes.size() - 16)));
  // This version 1 file holds such bytes as they are.
  EXPECT_TENSORS(read_checkpoint("lib/testing/saved/bare_bytes_v1.safetensors"), tensors);
}

TEST_F(CheckpointFile, KeepsTheModeAndTheLinksOfTheFileThatItReplaces) {
  namespace fs = std::filesystem;
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  fs::permissions(path, mode);
  fs::create_symlink(path.filename(), scratch / "latest");
  write_checkpoint(scratch / "latest", newer);
  EXPECT_TRUE(fs::is_symlink(scratch / "latest"));
  EXPECT_EQ(fs::status(path).permissions(), mode);
  EXPECT_TENSORS(read_checkpoint(path), newer);

  const std::string longest(255, 'n');
  fs::create_symlink(longest, scratch / "dangling");
  write_checkpoint(scratch / "dangling", newer);
  EXPECT_TENSORS(read_checkpoint(scratch / longest), newer);
  fs::create_symlink("loop", scratch / "loop");
  EXPECT_ERROR("levels of symbolic links", write_checkpoint(scratch / "loop", newer));
  mkfifo((scratch / "pipe").c_str(), 0600);
  EXPECT_ERROR("not a regular file", write_checkpoint(scratch / "pipe", newer));
}

TEST_F(CheckpointFile, TakesSeveralWritersAtOnce) {
  const auto write_often = [&] {
    for (int time = 0; time < 50; ++time) write_checkpoint(path, newer);
  };
  std::future<void> other = std::async(std::launch::async, write_often);
  write_often();
  other.get();
  EXPECT_TENSORS(read_checkpoint(path), newer);
  EXPECT_EQ(scratch.file_count(), 1);
}

}  // namespace
}  // namespace ampguard::testing
