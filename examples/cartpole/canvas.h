#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace cartpole {

// The values are those of the terminal's colour codes.
enum class Color {
  kBold = 1,
  kRed = 31,
  kGreen = 32,
  kYellow = 33,
  kMagenta = 35,
  kCyan = 36,
  kGrey = 90,
};

// `text` in colour, unless NO_COLOR is set.
std::string Paint(Color color, absl::string_view text);

// A picture in Braille characters, which hold 2 by 4 dots each. Coordinates
// count dots from the bottom left; what lies outside is dropped.
class Canvas {
 public:
  Canvas(int columns, int rows);

  void Disc(double x, double y, double radius, Color color);
  void Box(double left, double bottom, double right, double top, Color color);
  void Line(double x0, double y0, double x1, double y1, double radius,
            Color color);

  // From top to bottom.
  std::vector<std::string> Lines() const;

 private:
  struct Cell {
    uint8_t dots = 0;
    Color color = Color::kGrey;  // Of the last dot drawn.
  };

  void Dot(int x, int y, Color color);

  int columns_;
  int rows_;
  std::vector<Cell> cells_;
};

}  // namespace cartpole
