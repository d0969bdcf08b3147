#pragma once

#include <functional>

namespace reflexd {

// The thread that a request arrived on.
class Receiver {
 public:
  // Runs `task` there once it has read what else has already arrived, or enough
  // of that. It waits for nothing. Only for that thread to call.
  virtual void AfterReading(std::function<void()> task) = 0;

 protected:
  ~Receiver() = default;
};

}  // namespace reflexd
