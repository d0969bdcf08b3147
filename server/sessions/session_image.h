#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/sessions/session_table.h"

namespace reflexd {

// A session outside its table, on its way to or from somewhere else.
struct SessionImage {
  std::string owner;
  std::string id;
  VersionPtr version;
  std::vector<float> state;  // Empty in a listing.
  LastStep last;
  CountedReport reported;
  Duration idle{};
  bool sends_marks = false;  // Its robot did at the last step here.
};

struct SessionPage {
  std::vector<SessionImage> sessions;
  std::optional<size_t> next;  // Where the next page starts, if there is one.
};

}  // namespace reflexd
