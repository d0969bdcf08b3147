#pragma once

// The only ways in which a model's text and numbers enter C++ source.

#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace reflexd::exports {

// A string literal of plain ASCII, which is also safe in a comment.
std::string StringLiteral(absl::string_view text);

// One that reads back as the same float.
std::string FloatLiteral(float value);

// Appends the definition of a constant array.
void AppendArray(absl::string_view name, absl::Span<const float> values,
                 std::string& source);

// "reflexd_" and what an identifier can have of the name.
std::string NamespaceFor(absl::string_view model);

}  // namespace reflexd::exports
