#pragma once

// Who changes what. The author is kept for the thread, so that the one place
// through which all changes pass can name it.

#include <string>

#include "absl/strings/string_view.h"

namespace reflexd {

struct Author {
  // A token's name, a client certificate's, "anonymous" or "reflexd".
  std::string name = "reflexd";
  std::string peer;    // The address that the request came from, if any.
  std::string action;  // A method, a flag, a setting or a job.
  // False for what the server does by itself, also on a job's behalf.
  bool is_person = false;
};

// While it lives, the changes that this thread makes are that author's.
class ActingAs {
 public:
  explicit ActingAs(Author author);
  ~ActingAs();
  ActingAs(const ActingAs&) = delete;

  static const Author& Current();

 private:
  const Author author_;
  const Author* const outer_;
};

// Logs `event`, with the current author, for the model or job `subject`.
void LogChange(const char* event, const char* subject_field,
               absl::string_view subject, absl::string_view result);

}  // namespace reflexd
