#pragma once

#include <openssl/x509.h>

#include <memory>
#include <string>
#include <vector>

namespace reflexd {

template <typename T>
using OpenSslPtr = std::unique_ptr<T, void (*)(T*)>;

// In their order. Empty if one of them is damaged.
std::vector<OpenSslPtr<X509>> ReadPemCertificates(const std::string& text);

// Null if there is none, or if it has a password.
OpenSslPtr<EVP_PKEY> ReadPemKey(const std::string& text);

}  // namespace reflexd
