#include "server/app/security.h"

#include <filesystem>

#include "core/base/text.h"

namespace reflexd {
namespace {

absl::Status CheckSecurityFlags(const SecurityFlags& flags,
                                absl::string_view exposed) {
  if (flags.tls_cert.empty() != flags.tls_key.empty())
    return Invalid("--tls-cert and --tls-key go together; give both");
  if (!flags.tls_client_ca.empty() && flags.tls_cert.empty())
    return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
  if (!exposed.empty() && flags.tokens.empty() && flags.tls_client_ca.empty() &&
      !flags.allow_anonymous) {
    return Invalid(
        "%s is beyond loopback, where anyone who reaches it could %s a model; "
        "give --tokens or --tls-client-ca, or else --allow-anonymous",
        exposed, exposed == "--listen" ? "replace" : "run");
  }
  for (const std::string& path :
       {flags.tls_cert, flags.tls_key, flags.tls_client_ca, flags.tokens}) {
    std::error_code unused;
    if (!std::filesystem::is_fifo(path, unused)) continue;
    return Invalid("%s is a pipe, which cannot be read again; give a file",
                   Quote(path));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Security::Load(const SecurityFlags& flags,
                            absl::string_view exposed) {
  RETURN_IF_ERROR(CheckSecurityFlags(flags, exposed));
  if (!flags.tls_cert.empty()) {
    const auto parse = [mutual = !flags.tls_client_ca.empty()](
                           const auto& texts) -> absl::StatusOr<Certificates> {
      // An empty file must not turn the check of clients off.
      if (mutual && texts[2].empty())
        return Invalid("--tls-client-ca is empty");
      Certificates certificates{texts[0], texts[1], texts[2]};
      RETURN_IF_ERROR(certificates.Check());
      return certificates;
    };
    certificates_.emplace(
        "certificates",
        std::vector{flags.tls_cert, flags.tls_key, flags.tls_client_ca}, parse);
    RETURN_IF_ERROR(certificates_->Load());
  }
  if (flags.tokens.empty()) return absl::OkStatus();
  tokens_.emplace("tokens", std::vector{flags.tokens},
                  [](const auto& texts) { return Tokens::Parse(texts[0]); });
  RETURN_IF_ERROR(Within("--tokens", tokens_->Load()));
  // Later, removing the last one shuts everybody out.
  RETURN_IF_ERROR(Within("--tokens", tokens_->value()->CheckNotEmpty()));
  if (!exposed.empty() && !certificates_) {
    Log(LogLevel::kWarning, "tokens_in_plaintext",
        {{"remedy", "give --tls-cert, unless the network encrypts them"}});
  }
  return absl::OkStatus();
}

void Security::Reload() {
  if (certificates_) certificates_->Reload();
  if (tokens_) tokens_->Reload();
}

}  // namespace reflexd
