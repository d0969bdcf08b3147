#include "client/arrays/npz_writer.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/arrays/readers.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

std::string NpyHeaderOf(const RawArray& array) {
  std::string text = absl::StrCat("{'descr': '", array.type,
                                  "', 'fortran_order': False, 'shape': (",
                                  absl::StrJoin(array.shape, ", "), ",), }");
  // With the ten bytes before it, it ends on a multiple of 64.
  text.resize((text.size() + 10) / 64 * 64 + 53, ' ');
  text += '\n';
  const char start[] = {1, 0, static_cast<char>(text.size()),
                        static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kNpyMagic, absl::string_view(start, 4), text);
}

}  // namespace

absl::StatusOr<RawArray> TextArray(const std::vector<std::string>& texts) {
  std::vector<std::string> wide;
  size_t bytes = sizeof(char32_t);
  for (const std::string& text : texts) {
    ASSIGN_OR_RETURN(wide.emplace_back(), Recode(text, "UTF-8", "UCS-4LE"));
    bytes = std::max(bytes, wide.back().size());
  }
  RawArray array{absl::StrCat("<U", bytes / sizeof(char32_t)),
                 {std::ssize(texts)}};
  for (std::string& text : wide) {
    text.resize(bytes);
    array.bytes += text;
  }
  return array;
}

absl::StatusOr<std::string> WriteNpz(
    const std::map<std::string, RawArray>& arrays) {
  const Utf8Names utf8;
  std::string file;
  const std::unique_ptr<archive, int (*)(archive*)> zip(archive_write_new(),
                                                        archive_write_free);
  const auto append = [](archive*, void* out, const void* bytes, size_t size) {
    static_cast<std::string*>(out)->append(static_cast<const char*>(bytes),
                                           size);
    return static_cast<la_ssize_t>(size);
  };
  bool ok = archive_write_set_format_zip(zip.get()) == ARCHIVE_OK &&
            archive_write_zip_set_compression_store(zip.get()) == ARCHIVE_OK &&
            archive_write_set_bytes_per_block(zip.get(), 0) == ARCHIVE_OK &&
            archive_write_open(zip.get(), &file, nullptr, append, nullptr) ==
                ARCHIVE_OK;
  for (const auto& [name, array] : arrays) {
    const std::string header = NpyHeaderOf(array);
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(
        archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(),
                               (MemberName(name) + ".npy").c_str());
    archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
    archive_entry_set_size(entry.get(),
                           std::ssize(header) + std::ssize(array.bytes));
    ok = ok && archive_write_header(zip.get(), entry.get()) == ARCHIVE_OK;
    for (const std::string* part : {&header, &array.bytes}) {
      ok = ok && archive_write_data(zip.get(), part->data(), part->size()) ==
                     std::ssize(*part);
    }
  }
  if (ok && archive_write_close(zip.get()) == ARCHIVE_OK) return file;
  const char* cause = archive_error_string(zip.get());
  return absl::InternalError(
      absl::StrCat("cannot write an .npz: ", cause != nullptr ? cause : ""));
}

}  // namespace reflexd::arrays
