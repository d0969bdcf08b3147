#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <string>

#include "core/formats/isolated.h"

int main(int argc, char** argv) {
  // Children that misbehave, for formats/isolated_test.cc.
  const std::string name = argv[0];
  if (name == "dying-child") return raise(SIGTERM);
  if (name == "hanging-child") return pause();
  if (name == "descriptor-counting-child") {
    // With its file emptied, the child prepares itself and sends no reply.
    if (ftruncate(3, 0) != 0 || reflexd::RunImportChild(argc, argv) != 1)
      return 0;
    int open = 0;
    for (int fd = 0; fd < 1024; ++fd) open += fcntl(fd, F_GETFD) >= 0 ? 1 : 0;
    _exit(open);
  }

  if (const auto code = reflexd::RunImportChild(argc, argv)) return *code;
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
