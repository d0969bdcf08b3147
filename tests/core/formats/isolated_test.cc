#include "core/formats/isolated.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "absl/base/config.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "core/formats/native.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/corpus.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using std::chrono::milliseconds;

RltoolsFile FastPolicy() {
  return RltoolsFile(Chain({3}, {DenseLayer(4), GruLayer(4, true)}));
}

// The child's name makes tests/core/main.cc play a part.
absl::Status ImportWithChild(std::string name,
                             const ImportLimits& limits = {}) {
  char* const real = std::exchange(program_invocation_name, name.data());
  const auto result = ParseCheckpointIsolated(FastPolicy().Hdf5(), {}, limits);
  program_invocation_name = real;
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
  return result.status();
}

// Returns how many were refused.
int ImportMutations(const std::string& bytes, int count) {
  Random random(bytes.size());
  int refused = 0;
  for (int i = 0; i < count; ++i) {
    const absl::Status status =
        ParseCheckpointIsolated(Mutate(bytes, random), {},
                                {.time = milliseconds(2000)})
            .status();
    if (status.ok()) continue;
    ++refused;
    EXPECT_TRUE(IsInvalid(status, {}));
    EXPECT_EQ(Printable(status.message()), status.message());
  }
  return refused;
}

TEST(Isolated, GivesWhatADirectImportGivesFromManyThreads) {
  const RltoolsFile file = FastPolicy();
  std::vector<std::jthread> threads;
  for (const std::string& bytes :
       {file.Hdf5(), file.Tar(), file.Hdf5(), file.Hdf5()}) {
    threads.emplace_back([bytes] {
      const auto direct = ParseCheckpoint(bytes);
      const auto isolated = ParseCheckpointIsolated(bytes);
      ASSERT_OK(direct);
      ASSERT_OK(isolated);
      EXPECT_EQ(WriteNative(isolated->graph, isolated->example),
                WriteNative(direct->graph, direct->example));
      EXPECT_EQ(isolated->format, direct->format);
      EXPECT_EQ(isolated->notices, direct->notices);
      EXPECT_FALSE(isolated->notices.empty());
    });
  }
}

TEST(Isolated, PassesOptionsInAndErrorsOut) {
  const TempDir dir;
  const std::string path = dir.Write("policy.h5", FastPolicy().Hdf5());
  EXPECT_OK(LoadCheckpointIsolated(path, {.gru_fast_tanh = true}));
  const auto refused = LoadCheckpointIsolated(path, {.gru_fast_tanh = false});
  EXPECT_TRUE(IsInvalid(refused, {"policy.h5", "FAST_TANH"}));
  EXPECT_EQ(refused.status(),
            LoadCheckpoint(path, {.gru_fast_tanh = false}).status());
}

TEST(Isolated, ReportsADeathBySignalEvenOneThatTheParentBlocks) {
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  EXPECT_TRUE(
      IsInvalid(ImportWithChild("dying-child"), {"crashed (signal 15)"}));
  pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
}

TEST(Isolated, EndsAChildThatHangs) {
  EXPECT_TRUE(
      IsInvalid(ImportWithChild("hanging-child", {.time = milliseconds(50)}),
                {"limit of 0.05 s"}));
}

TEST(Isolated, TheChildInheritsNoDescriptor) {
  const int inheritable = fcntl(STDERR_FILENO, F_DUPFD, 100);
  // Three on /dev/null, the file and the reply.
  EXPECT_TRUE(IsInvalid(ImportWithChild("descriptor-counting-child"),
                        {"(exit code 5)"}));
  close(inheritable);
}

TEST(Isolated, LimitsTheChildsMemory) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
  GTEST_SKIP() << "a sanitizer cannot run under an address-space limit";
#endif
  EXPECT_TRUE(IsInvalid(ParseCheckpointIsolated(FastPolicy().Hdf5(), {},
                                                {.base_memory_bytes = 0}),
                        {"passed its limit"}));
}

TEST(Isolated, DamagedFilesAreRefusedOrLoaded) {
  EXPECT_GT(ImportMutations(FastPolicy().Hdf5(), 60), 10);
  EXPECT_GT(ImportMutations(FastPolicy().Tar(), 30), 10);
}

TEST(Isolated, DamagedCorpusFilesAreRefusedOrLoaded) {
  SKIP_WITHOUT_CORPUS();
  int refused = 0;
  for (const std::string& name : ServedRltoolsCases()) {
    refused += ImportMutations(
        Must(ReadFile(ReadRltoolsCase(name).model_path, kMaxCheckpointBytes)),
        15);
  }
  EXPECT_GT(refused, 20);
}

}  // namespace
}  // namespace reflexd
