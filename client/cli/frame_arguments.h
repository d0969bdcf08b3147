#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cli/command.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::cli {

// The pictures among a step's values: @FILE or PORT=@FILE.
class FrameArguments {
 public:
  // Adds --bgr and --range.
  void Declare(Arguments& arguments);
  // Returns whether `word` names a picture, and if so keeps it.
  bool Take(const std::string& word);
  bool empty() const { return files_.empty(); }

  // Reads the files into the request.
  absl::Status AddTo(reflex::v1::EvaluateStepRequest& request) const;

 private:
  std::vector<std::pair<std::string, std::string>> files_;  // Port and path.
  bool bgr_ = false;
  std::optional<reflex::v1::Frames::Range> range_;
};

}  // namespace reflexd::cli
