#pragma once

#include <termios.h>

#include <optional>
#include <string>
#include <vector>

namespace cartpole {

// From here on Ctrl-C and its kin only set StopSignal(), so that destructors
// get to restore the terminal and stop the server.
void CatchStopSignals();
// Zero until one arrives.
int StopSignal();

// Whether stdout is a terminal that can be drawn on.
bool CanDraw();
// Whether stdin is a terminal with this program in its foreground.
bool CanAsk();
// Returns at Enter, at the end of input or at a stop signal.
void WaitForEnter();

// Owns the terminal's alternate screen while it lives.
class Screen {
 public:
  struct Size {
    int columns = 80;
    int rows = 24;
  };

  Screen();
  ~Screen();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;

  static Size size();
  void Show(const std::vector<std::string>& lines);

 private:
  std::optional<termios> saved_input_;
};

}  // namespace cartpole
