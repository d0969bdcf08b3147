#include "server/observe/audit.h"

#include <utility>

#include "server/observe/log.h"

namespace reflexd {
namespace {

thread_local const Author* current_author = nullptr;

}  // namespace

ActingAs::ActingAs(Author author)
    : author_(std::move(author)),
      outer_(std::exchange(current_author, &author_)) {}

ActingAs::~ActingAs() { current_author = outer_; }

const Author& ActingAs::Current() {
  static const Author server;
  return current_author == nullptr ? server : *current_author;
}

void LogChange(const char* event, const char* subject_field,
               absl::string_view subject, absl::string_view result) {
  const Author& author = ActingAs::Current();
  Log(LogLevel::kAudit, event,
      {{subject_field, subject},
       {"by", author.name},
       {"peer", author.peer},
       {"action", author.action},
       {"result", result}});
}

}  // namespace reflexd
