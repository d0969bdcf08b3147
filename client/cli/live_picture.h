#pragma once

#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace reflexd::cli {

// Lines on a terminal that are redrawn in place. On any other stream it draws
// nothing.
class LivePicture {
 public:
  explicit LivePicture(std::FILE* stream)
      : stream_(stream), terminal_(isatty(fileno(stream)) != 0) {}

  bool on_terminal() const { return terminal_; }

  void Draw(const std::vector<std::string>& lines) {
    if (!terminal_) return;
    // Long lines are cut instead of wrapped, so that their number is known.
    std::string text = drawn_ > 0
                           ? absl::StrFormat("\r\x1b[%dA\x1b[J\x1b[?7l", drawn_)
                           : "\x1b[?7l";
    for (const std::string& line : lines) absl::StrAppend(&text, line, "\n");
    absl::FPrintF(stream_, "%s\x1b[?7h", text);
    std::fflush(stream_);
    drawn_ = lines.size();
  }

 private:
  std::FILE* const stream_;
  const bool terminal_;
  size_t drawn_ = 0;
};

}  // namespace reflexd::cli
