#include "client/cpp/credentials.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace reflexd::client {
namespace {

constexpr size_t kMaxCredentialFileBytes = 1 << 20;
constexpr size_t kMaxTokenBytes = 4096;

void TakeFromEnvironment(const char* name, std::string& value) {
  const char* text = std::getenv(name);
  if (value.empty() && text != nullptr) value = text;
}

// Without a port gRPC would quietly try 443, and it takes a URL for a host.
bool IsHostAndPort(absl::string_view address) {
  for (const char* scheme : {"http://", "https://", "grpc://", "grpcs://"}) {
    if (absl::StartsWith(address, scheme)) return false;
  }
  const size_t colon = address.rfind(':');
  int port = 0;
  return colon != address.npos &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port > 0 &&
         port < 65536;
}

absl::StatusOr<std::string> ReadSmallFile(const char* what,
                                          const std::string& path) {
  const std::string context =
      absl::StrFormat("cannot read %s '%s'", what, path);
  FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, context);
  const absl::Cleanup closer = [file] { std::fclose(file); };
  std::string text;
  char block[4096];
  while (const size_t size = std::fread(block, 1, sizeof block, file)) {
    text.append(block, size);
    if (text.size() > kMaxCredentialFileBytes) {
      return absl::InvalidArgumentError(context + ": it is over 1 MiB");
    }
  }
  if (std::ferror(file) != 0) return absl::ErrnoToStatus(errno, context);
  return text;
}

// `label` ends the line that begins the block.
absl::Status ReadPem(const char* what, const std::string& path,
                     const char* label, std::string& pem) {
  if (path.empty()) return absl::OkStatus();
  auto text = ReadSmallFile(what, path);
  if (!text.ok()) return text.status();
  pem = *std::move(text);
  if (!absl::StrContains(pem, absl::StrCat(label, "-----"))) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s '%s' has no %s in PEM form; check that it is the right file", what,
        path, label));
  }
  if (absl::StrContains(pem, "ENCRYPTED")) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s '%s' has a passphrase; remove it with `openssl pkey`", what, path));
  }
  return absl::OkStatus();
}

std::string TokenName(const ClientOptions& options) {
  return options.token_file.empty()
             ? "the token"
             : absl::StrFormat("the token in '%s'", options.token_file);
}

absl::StatusOr<std::string> ReadToken(const ClientOptions& options) {
  absl::StatusOr<std::string> text = options.token;
  if (!options.token_file.empty()) {
    text = ReadSmallFile("the token file", options.token_file);
  } else if (options.token.empty()) {
    return "";
  }
  if (!text.ok()) return text;
  const absl::string_view token =
      absl::StripAsciiWhitespace(absl::StripPrefix(*text, "\xEF\xBB\xBF"));
  if (token.empty() || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s must be one word of 1 to %d ASCII characters; give the token "
        "alone, without its name and role",
        TokenName(options), kMaxTokenBytes));
  }
  return std::string(token);
}

// gRPC tells why it could not connect only in words.
std::string WhyUnreachable(const ClientOptions& options,
                           absl::string_view message) {
  const auto says = [&](absl::string_view words) {
    return absl::StrContains(absl::AsciiStrToLower(message), words);
  };
  if (says("wrong version number") || says("wrong_version_number")) {
    return "it does not speak TLS; leave out `tls` and the TLS files, also "
           "those in REFLEXD_CLIENT_TLS_*";
  }
  if (says("not in peer certificate")) {
    return "its certificate is for another name; use a name that is in the "
           "certificate as `server`";
  }
  if (says("verify failed") || says("verify_failed")) {
    return "its certificate has expired or is not from a trusted authority; "
           "give that authority's certificate as `tls_ca`";
  }
  if (says("empty address list") || says("empty update") ||
      says("failed to create secure")) {
    return "the TLS files are damaged, or `tls_key` does not belong to "
           "`tls_cert`";
  }
  if (says("permission denied")) {
    return "permission denied; join the group that owns the socket";
  }
  const bool hung_up = says("socket closed") || says("reset by peer") ||
                       says("broken pipe") || says("handshake") ||
                       says("failed parsing http/2") || says("unwrap failed");
  if (!hung_up) {
    const size_t last = message.rfind(": ");
    return absl::StrCat(
        message.substr(says("dns") || last == message.npos ? 0 : last + 2),
        "; start reflexd there, or name another server with `server`");
  }
  if (!options.tls) {
    return "it closed the plaintext connection; if it uses TLS, give `tls_ca` "
           "or `tls`";
  }
  if (says("handshake")) {
    return "the TLS handshake failed; check that the server uses TLS, and that "
           "its certificate is valid and from the authority in `tls_ca`";
  }
  return options.tls_cert.empty()
             ? "it closed the TLS connection; if it requires a client "
               "certificate, give `tls_cert` and `tls_key`"
             : "it closed the TLS connection; check that `tls_cert` is valid "
               "and from the authority that the server trusts";
}

}  // namespace

bool IsUnixAddress(absl::string_view address) {
  return absl::StartsWith(address, "unix:") ||
         absl::StartsWith(address, "unix-abstract:");
}

absl::StatusOr<ClientOptions> Complete(ClientOptions options) {
  if (options.use_environment) {
    TakeFromEnvironment("REFLEXD_SERVER", options.server);
    if (options.token.empty()) {
      TakeFromEnvironment("REFLEXD_TOKEN_FILE", options.token_file);
    }
    TakeFromEnvironment("REFLEXD_TOKEN", options.token);
    TakeFromEnvironment("REFLEXD_CLIENT_TLS_CA", options.tls_ca);
    TakeFromEnvironment("REFLEXD_CLIENT_TLS_CERT", options.tls_cert);
    TakeFromEnvironment("REFLEXD_CLIENT_TLS_KEY", options.tls_key);
  }
  if (options.server.empty()) options.server = "127.0.0.1:50051";
  if (IsUnixAddress(options.server)) {
    options.tls = false;
    options.tls_ca = options.tls_cert = options.tls_key = "";
  } else if (!IsHostAndPort(options.server)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "'%s' is not a server address; write HOST:PORT, such as "
        "127.0.0.1:50051, or unix:PATH",
        options.server));
  }
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError(
        "a client certificate needs both `tls_cert` and `tls_key`");
  }
  options.tls |= !options.tls_ca.empty() || !options.tls_cert.empty();
  return options;
}

absl::StatusOr<Credentials> Credentials::Read(const ClientOptions& options) {
  auto token = ReadToken(options);
  if (!token.ok()) return token.status();
  Credentials read{.token = *std::move(token)};
  absl::Status status =
      ReadPem("the CA file", options.tls_ca, "CERTIFICATE", read.ca);
  status.Update(ReadPem("the certificate file", options.tls_cert, "CERTIFICATE",
                        read.cert));
  status.Update(
      ReadPem("the key file", options.tls_key, "PRIVATE KEY", read.key));
  if (!status.ok()) return status;
  return read;
}

absl::Status Explain(const ClientOptions& options, const absl::Status& error) {
  const absl::string_view message = error.message();
  if (absl::IsUnauthenticated(error)) {
    return absl::UnauthenticatedError(
        options.token.empty() && options.token_file.empty()
            ? absl::StrFormat("%s needs a token; give `token_file`, or set "
                              "REFLEXD_TOKEN",
                              options.server)
            : absl::StrFormat("%s does not accept %s; use one from its "
                              "--tokens file",
                              options.server, TokenName(options)));
  }
  for (const char* start :
       {"failed to connect", "connections to all backends", "DNS resolution",
        "empty address list", "Empty update", "Failed to create secure"}) {
    if (absl::StartsWith(message, start)) {
      return absl::UnavailableError(
          absl::StrFormat("cannot connect to %s: %s", options.server,
                          WhyUnreachable(options, message)));
    }
  }
  // The server's own refusals have their remedy after a semicolon.
  if (absl::IsUnavailable(error) && !absl::StrContains(message, "; ")) {
    return absl::UnavailableError(
        absl::StrFormat("%s: %s; check that reflexd is running there",
                        options.server, message));
  }
  return error;
}

}  // namespace reflexd::client
