#include "server/app/websocket_module.h"

#include <dlfcn.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "core/devices/module_path.h"

namespace reflexd {

absl::StatusOr<const WebSocketModule*> LoadWebSocketModule() {
  const std::string path = ModulePath("libreflexd_websocket.so");
  if (access(path.c_str(), F_OK) != 0) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "its module is not at '%s'; ./dev build makes it, from Boost and "
        "msgpack-cxx",
        Printable(path)));
  }
  const auto unusable = [&](absl::string_view cause) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "cannot use '%s': %s; use the one that was built with this program",
        Printable(path), Printable(cause)));
  };
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return unusable(dlerror());
  const auto* module = static_cast<const WebSocketModule*>(
      dlsym(library, "reflexd_websocket_module"));
  if (module == nullptr) return unusable("it is some other library");
  if (absl::string_view(module->version) != REFLEXD_MODULE_VERSION) {
    return unusable(absl::StrFormat("it is version %s, not %s", module->version,
                                    REFLEXD_MODULE_VERSION));
  }
  return module;
}

}  // namespace reflexd
