#include <cstdio>

#include "absl/strings/str_format.h"
#include "core/formats/isolated.h"
#include "server/app/serve.h"
#include "server/observe/log.h"

int main(int argc, char** argv) {
  if (const auto code = reflexd::RunImportChild(argc, argv)) return *code;

  const auto flags = reflexd::ParseFlags(argc, argv);
  if (!flags.ok()) {
    absl::FPrintF(stderr, "reflexd: %s\n", flags.status().message());
    return 2;
  }
  if (const auto* help = std::get_if<reflexd::HelpText>(&*flags)) {
    std::fputs(help->text.c_str(), stdout);
    return 0;
  }
  const absl::Status status =
      reflexd::Serve(std::get<reflexd::ServerOptions>(*flags));
  if (status.ok()) return 0;
  reflexd::Log(reflexd::LogLevel::kError, "failed",
               {{"error", status.message()}});
  return 1;
}
