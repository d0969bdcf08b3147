#include "client/cli/progress.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

constexpr uint64_t kBarWidth = 24;
constexpr std::chrono::milliseconds kDrawingPeriod(100);

}  // namespace

Progress::Progress(std::string verb, Unit unit)
    : verb_(std::move(verb)),
      unit_(unit),
      visible_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() { Say(""); }

void Progress::Show(uint64_t done, uint64_t total) {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_drawing_ && done != total) return;
  next_drawing_ = now + kDrawingPeriod;
  if (total == 0) return Say(verb_ + " " + Amount(done));
  const uint64_t percent = std::min(done, total) * 100 / total;
  Say(absl::StrFormat("%s [%-*s] %3d%% of %s", verb_, kBarWidth,
                      std::string(percent * kBarWidth / 100, '#'), percent,
                      Amount(total)));
}

void Progress::Say(const std::string& text) const {
  if (visible_) absl::FPrintF(stderr, "\r%s\x1b[K", text);
}

std::string Progress::Amount(uint64_t count) const {
  return unit_ == Unit::kBytes ? FormatBytes(static_cast<int64_t>(count))
                               : absl::StrFormat("%d sessions", count);
}

}  // namespace reflexd::cli
