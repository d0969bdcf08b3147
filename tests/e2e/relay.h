#pragma once

#include <functional>
#include <string>
#include <thread>

namespace reflexd {

// A faulty network: passes one connection at a time on to a loopback server.
class Relay {
 public:
  // Sees, and may change, each piece that the server sends. False cuts the
  // connection. Runs on the relay's thread.
  using Fault = std::function<bool(std::string& piece)>;

  Relay(const std::string& server, Fault fault);
  ~Relay();

  const std::string& address() const { return address_; }

 private:
  int listener_;
  std::string address_;
  std::thread thread_;
};

}  // namespace reflexd
