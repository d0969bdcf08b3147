#include "core/onnx/read/archive.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/onnx/import.h"
#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {
namespace {

// Trained weights hardly compress.
constexpr int64_t kBaseExpandedBytes = int64_t{64} << 20;
constexpr int64_t kBytesPerArchiveByte = 4;
constexpr int64_t kMaxEntries = 200'000;

using Handle = std::unique_ptr<archive, int (*)(archive*)>;

class ArchiveReader {
 public:
  explicit ArchiveReader(absl::string_view bytes)
      : handle_(archive_read_new(), archive_read_free),
        limit_(std::min(
            kMaxOnnxBytes,
            kBaseExpandedBytes + kBytesPerArchiveByte * std::ssize(bytes))) {
    // Anything but OK from the filter means that it would run a program.
    if (archive_read_support_filter_gzip(get()) != ARCHIVE_OK ||
        archive_read_support_format_tar(get()) != ARCHIVE_OK ||
        archive_read_support_format_zip(get()) != ARCHIVE_OK ||
        archive_read_open_memory(get(), bytes.data(), bytes.size()) !=
            ARCHIVE_OK) {
      Damaged();
    }
  }

  // The path of the next plain file.
  std::optional<std::string> Next() {
    while (true) {
      archive_entry* entry = nullptr;
      const int result = archive_read_next_header(get(), &entry);
      if (result == ARCHIVE_EOF) return std::nullopt;
      if (result != ARCHIVE_OK && result != ARCHIVE_WARN) Damaged();
      if (++entries_ > kMaxEntries) {
        Refuse("the archive has more than the limit of %d entries",
               kMaxEntries);
      }
      declared_ = std::max<int64_t>(0, archive_entry_size(entry));
      Count(declared_);
      const char* name = archive_entry_pathname(entry);
      if (name == nullptr) name = archive_entry_pathname_utf8(entry);
      if (name != nullptr && archive_entry_filetype(entry) == AE_IFREG &&
          archive_entry_hardlink(entry) == nullptr) {
        return std::string(absl::StripPrefix(name, "./"));
      }
    }
  }

  std::string Contents() {
    std::string contents;
    contents.reserve(declared_);
    std::string block(1 << 16, '\0');
    while (true) {
      const int64_t count =
          archive_read_data(get(), block.data(), block.size());
      if (count < 0) Damaged();
      if (count == 0) return contents;
      // A streamed zip declares no size.
      const int64_t covered = std::min(count, declared_);
      declared_ -= covered;
      Count(count - covered);
      contents.append(block, 0, count);
    }
  }

 private:
  archive* get() const { return handle_.get(); }

  void Count(int64_t bytes) {
    if (bytes > limit_ - expanded_) {
      Refuse(
          "the archive expands beyond the limit of %s for one of its size; "
          "send an uncompressed tar",
          FormatBytes(limit_));
    }
    expanded_ += bytes;
  }

  [[noreturn]] void Damaged() const {
    const char* cause = archive_error_string(get());
    Refuse("it is not a whole tar or zip archive (%s)",
           Printable(cause != nullptr ? cause : "unreadable"));
  }

  Handle handle_;
  int64_t limit_;
  int64_t expanded_ = 0;
  int64_t entries_ = 0;
  int64_t declared_ = 0;
};

la_ssize_t Append(archive* /*writer*/, void* tar, const void* data,
                  size_t size) {
  static_cast<std::string*>(tar)->append(static_cast<const char*>(data), size);
  return static_cast<la_ssize_t>(size);
}

}  // namespace

Members ReadArchive(absl::string_view bytes) {
  ArchiveReader reader(bytes);
  Members members;
  while (const std::optional<std::string> path = reader.Next()) {
    if (!members.emplace(*path, reader.Contents()).second) {
      Refuse("the archive holds %s twice; make it anew", Quote(*path));
    }
  }
  return members;
}

std::string WriteTar(const Members& members) {
  std::string tar;
  size_t size = 0;
  for (const auto& [path, contents] : members) {
    size += path.size() + contents.size() + 4096;
  }
  tar.reserve(size);  // So that nothing is thrown through the library.
  const Handle writer(archive_write_new(), archive_write_free);
  bool good =
      archive_write_set_format_gnutar(writer.get()) == ARCHIVE_OK &&
      archive_write_set_bytes_per_block(writer.get(), 0) == ARCHIVE_OK &&
      archive_write_open(writer.get(), &tar, nullptr, Append, nullptr) ==
          ARCHIVE_OK;
  for (const auto& [path, contents] : members) {
    const std::unique_ptr<archive_entry, void (*)(archive_entry*)> entry(
        archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(entry.get(), path.c_str());
    archive_entry_set_mode(entry.get(), AE_IFREG | 0644);
    archive_entry_set_size(entry.get(), std::ssize(contents));
    good = good &&
           archive_write_header(writer.get(), entry.get()) >= ARCHIVE_WARN &&
           archive_write_data(writer.get(), contents.data(), contents.size()) ==
               std::ssize(contents);
  }
  if (!good || archive_write_close(writer.get()) != ARCHIVE_OK) {
    Refuse("the model and its external data could not be put in a tar");
  }
  return tar;
}

bool IsModelPath(absl::string_view path) {
  return absl::EndsWithIgnoreCase(path, ".onnx") &&
         !absl::StartsWith(path.substr(path.rfind('/') + 1), "._");
}

bool HasModelPath(absl::string_view archive) try {
  ArchiveReader reader(archive);
  while (const std::optional<std::string> path = reader.Next()) {
    if (IsModelPath(*path)) return true;
  }
  return false;
} catch (const Refusal&) {
  return false;
}

}  // namespace reflexd::onnx_import
