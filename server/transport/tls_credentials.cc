#include "server/transport/tls_credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <atomic>

// gRPC 1.64 moved the C functions to this header, and gave ServerCredentials a
// constructor that takes the C credentials in place of its default one.
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#define REFLEXD_NO_C_CREDENTIALS nullptr
#else
#define REFLEXD_NO_C_CREDENTIALS
#endif

namespace reflexd {
namespace {

class ReloadingCredentials final : public grpc::ServerCredentials {
 public:
  explicit ReloadingCredentials(const Reloaded<Certificates>& certificates)
      : ServerCredentials(REFLEXD_NO_C_CREDENTIALS),
        certificates_(certificates),
        credentials_(grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                certificates.value()->client_authorities.empty()
                    ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                    : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY,
                Fetch, this))) {}
  ~ReloadingCredentials() override {
    grpc_server_credentials_release(credentials_);
  }

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*unused*/) override {
  }

 private:
  int AddPortToServer(const std::string& address,
                      grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), credentials_);
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* data, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadingCredentials*>(data);
    const uint64_t generation = self.certificates_.generation();
    if (self.fetched_.exchange(generation) == generation)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const auto latest = self.certificates_.value();
    const grpc_ssl_pem_key_cert_pair pair{latest->key.c_str(),
                                          latest->chain.c_str()};
    // gRPC aborts without any, even when it asks no client for a certificate.
    const std::string& authorities = latest->client_authorities.empty()
                                         ? latest->chain
                                         : latest->client_authorities;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(),
                                                        &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Reloaded<Certificates>& certificates_;
  std::atomic<uint64_t> fetched_ = 0;
  grpc_server_credentials* const credentials_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> TlsCredentials(
    const Reloaded<Certificates>& certificates) {
  return std::make_shared<ReloadingCredentials>(certificates);
}

}  // namespace reflexd
