#include "client/arrays/npz_writer.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <bit>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/arrays/readers.h"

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

std::u32string CodePoints(const std::string& text) {
  std::u32string points;
  for (const unsigned char byte : text) {
    const int ones = std::countl_one(byte);
    if (ones != 1 || points.empty()) points += U'\0';
    points.back() = points.back() << 6 | (byte & 0x7fU >> ones);
  }
  return points;
}

}  // namespace

RawArray TextArray(const std::vector<std::string>& texts) {
  size_t width = 1;
  for (const std::string& text : texts)
    width = std::max(width, CodePoints(text).size());
  RawArray array{absl::StrCat("<U", width), {std::ssize(texts)}};
  for (const std::string& text : texts) {
    std::u32string points = CodePoints(text);
    points.resize(width);
    array.bytes.append(reinterpret_cast<const char*>(points.data()), 4 * width);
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
    archive_entry_set_pathname(entry.get(), (name + ".npy").c_str());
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
