#include "examples/cartpole/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace cartpole {
namespace {

// The alternate screen, the cursor, and the wrapping of long lines.
constexpr char kTakeScreen[] = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr char kRestoreScreen[] = "\x1b[?7h\x1b[?25h\x1b[?1049l";
constexpr char kHome[] = "\x1b[H";
constexpr char kClearLine[] = "\x1b[K";
constexpr char kClearBelow[] = "\x1b[J";

std::atomic<int> stop_signal = 0;

void Write(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

void CatchStopSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE}) {
    std::signal(number, [](int caught) { stop_signal = caught; });
  }
}

int StopSignal() { return stop_signal; }

bool CanDraw() {
  const char* kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 &&
         (kind == nullptr || std::strcmp(kind, "dumb") != 0);
}

bool CanAsk() { return tcgetpgrp(STDIN_FILENO) == getpgrp(); }

void WaitForEnter() {
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  while (StopSignal() == 0 && poll(&input, 1, /*timeout=*/100) <= 0) {
  }
  tcflush(STDIN_FILENO, TCIFLUSH);
}

Screen::Screen() {
  if (termios mode; CanAsk() && tcgetattr(STDIN_FILENO, &mode) == 0) {
    saved_input_ = mode;
    mode.c_lflag &= ~ECHO;
    // Ctrl-Z would hand the shell a screen with no cursor.
    mode.c_cc[VSUSP] = _POSIX_VDISABLE;
    tcsetattr(STDIN_FILENO, TCSANOW, &mode);
  }
  Write(kTakeScreen);
}

Screen::~Screen() {
  Write(kRestoreScreen);
  if (saved_input_) tcsetattr(STDIN_FILENO, TCSAFLUSH, &*saved_input_);
}

Screen::Size Screen::size() {
  winsize window = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_col == 0 ||
      window.ws_row == 0) {
    return {};
  }
  return {window.ws_col, window.ws_row};
}

void Screen::Show(const std::vector<std::string>& lines) {
  const size_t rows = size().rows;
  std::string frame = kHome;
  for (size_t i = 0; i < lines.size() && i < rows; ++i) {
    frame += (i == 0 ? "" : "\n") + lines[i] + kClearLine;
  }
  Write(frame + kClearBelow);
}

}  // namespace cartpole
