#include "core/onnx/decide/port_names.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace reflexd::onnx_import {
namespace {

using NameWords = std::vector<std::string>;

// Each of these is a list of words, parted by spaces.
constexpr char kMemoryWords[] =
    "h c hx cx hy cy hn cn hxs hidden hiddens cell carry memory mem mems cache "
    "caches cached kv rnn lstm gru recurrent history hist buffer";
constexpr char kSensorWords[] =
    "obs observation observations sensor sensors image images rgb depth pixels "
    "goal target command commands cmd proprio robot joint dof env world pose";
constexpr char kOldWords[] =
    "in ins input past prev previous last old init initial current";
constexpr char kNewWords[] = "out outs output present next new updated final n";

bool IsAmong(const std::string& word, absl::string_view list) {
  const std::vector<absl::string_view> words = absl::StrSplit(list, ' ');
  return std::ranges::count(words, word) > 0;
}

bool HasAnyOf(const NameWords& words, absl::string_view list) {
  return std::ranges::any_of(
      words, [&](const std::string& word) { return IsAmong(word, list); });
}

bool IsNumeral(const std::string& word) { return absl::ascii_isdigit(word[0]); }

// tf2onnx ends names with the index of a TensorFlow output.
absl::string_view WithoutIndex(absl::string_view name) {
  return absl::StripSuffix(name, ":0");
}

NameWords WordsOf(absl::string_view name) {
  std::string spaced;
  char last = ' ';
  for (const char c : WithoutIndex(name)) {
    if (absl::ascii_isdigit(c) != absl::ascii_isdigit(last) ||
        (absl::ascii_isupper(c) && absl::ascii_islower(last))) {
      spaced += ' ';
    }
    spaced += absl::ascii_isalnum(c) ? absl::ascii_tolower(c) : ' ';
    last = c;
  }
  // Hugging Face has these words in its inputs' names only.
  absl::StrReplaceAll({{"key values", ""}, {"key value", ""}}, &spaced);
  return absl::StrSplit(spaced, ' ', absl::SkipEmpty());
}

// Without the words that tell an old value from a new one.
NameWords SubjectOf(NameWords words) {
  std::erase_if(words, [](const std::string& word) {
    return IsAmong(word, kOldWords) || IsAmong(word, kNewWords);
  });
  return words;
}

absl::string_view Stem(absl::string_view name,
                       std::initializer_list<const char*> prefixes,
                       std::initializer_list<const char*> suffixes) {
  name = WithoutIndex(name);
  for (const char* prefix : prefixes) name = absl::StripPrefix(name, prefix);
  for (const char* suffix : suffixes) name = absl::StripSuffix(name, suffix);
  return name;
}

}  // namespace

NameMatch MatchNames(absl::string_view input, absl::string_view output) {
  const NameWords old_words = WordsOf(input);
  const NameWords new_words = WordsOf(output);
  const NameWords subject = SubjectOf(old_words);
  if (input == output || subject != SubjectOf(new_words)) {
    return NameMatch::kNone;
  }
  if (HasAnyOf(old_words, "past") && HasAnyOf(new_words, "present")) {
    return NameMatch::kSameWords;
  }
  const bool same_stem = Stem(input, {"in_"}, {"_in", "_ins"}) ==
                         Stem(output, {"out_", "next_", "new_"},
                              {"_out", "_outs", "_next", "_new"});
  // Exporters number their ports, as in in_0 and out_0.
  const bool numbered = !subject.empty() || !same_stem;
  if (numbered && std::ranges::all_of(subject, IsNumeral)) {
    return NameMatch::kNone;
  }
  const NameMatch sure =
      same_stem ? NameMatch::kSameStem : NameMatch::kSameWords;
  const bool goes_in = HasAnyOf(old_words, "in ins");
  const bool comes_out = HasAnyOf(new_words, "out outs");
  const bool predicts = HasAnyOf(new_words, "next new");
  if ((goes_in && comes_out) || NamesMemory(input)) return sure;
  if (NamesSensor(input)) {
    return same_stem ? NameMatch::kPrediction : NameMatch::kNone;
  }
  if (same_stem && !predicts) return sure;
  if (NamesState(input)) return NameMatch::kAnyState;
  return same_stem ? NameMatch::kPrediction : NameMatch::kNone;
}

bool NamesMemory(absl::string_view name) {
  return HasAnyOf(WordsOf(name), kMemoryWords);
}

bool NamesState(absl::string_view name) {
  return NamesMemory(name) || HasAnyOf(WordsOf(name), "state states");
}

bool NamesSensor(absl::string_view name) {
  return HasAnyOf(WordsOf(name), kSensorWords) && !NamesMemory(name);
}

bool NamesWholeObservation(absl::string_view name) {
  const NameWords subject = SubjectOf(WordsOf(name));
  return subject.size() == 1 &&
         HasAnyOf(subject, "obs observation observations");
}

bool NamesAction(absl::string_view name) {
  NameWords subject = SubjectOf(WordsOf(name));
  std::erase_if(subject, IsNumeral);
  return !subject.empty() && IsAmong(subject.back(), "act action actions");
}

}  // namespace reflexd::onnx_import
