#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/formats/isolated.h"
#include "server/app/serve.h"
#include "server/observe/log.h"

namespace {

// The connection table tells a Unix socket's clients apart by gRPC's names for
// them, and a current gRPC's event engine gives them all one name. This sets a
// variable, so it comes before any thread. gRPC 1.51, which lacks the header,
// would warn of the setting.
void KeepNamesOfUnixClients() {
#if __has_include(<grpc/credentials.h>)
  const char* chosen = std::getenv("GRPC_EXPERIMENTS");
  const std::string experiments =
      absl::StrCat(chosen == nullptr ? "" : chosen,
                   ",-event_engine_for_all_other_endpoints");
  setenv("GRPC_EXPERIMENTS", experiments.c_str(), /*overwrite=*/1);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  if (const auto code = reflexd::RunImportChild(argc, argv)) return *code;
  KeepNamesOfUnixClients();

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
