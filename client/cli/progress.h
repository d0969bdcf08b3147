#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace reflexd::cli {

// A bar on standard error, if that is a terminal. It is erased at the end.
class Progress {
 public:
  enum class Unit { kBytes, kSessions };

  Progress(std::string verb, Unit unit);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // A `total` of 0 is unknown.
  void Show(uint64_t done, uint64_t total);
  // Replaces the bar.
  void Say(const std::string& text) const;

 private:
  std::string Amount(uint64_t count) const;

  const std::string verb_;
  const Unit unit_;
  const bool visible_;
  std::chrono::steady_clock::time_point next_drawing_;
};

}  // namespace reflexd::cli
