#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/frames/readers.h"

namespace reflexd {
namespace {

class PngReader {
 public:
  explicit PngReader(absl::string_view file) : unread_(file) {}
  PngReader(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::Status Read(const FrameFormat& format, std::vector<uint8_t>& rgb) {
    // libpng only warns of some damage, such as a wrong checksum of the pixels.
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail, Fail);
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr)
      return absl::ResourceExhaustedError("there is no memory to read a PNG");
    RETURN_IF_ERROR(Try([&] {
      png_set_read_fn(png_, this, Supply);
      // Profiles and texts change no pixel here, and can inflate without end.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(png_, info_);
    }));
    RETURN_IF_ERROR(CheckFrameSize(png_get_image_width(png_, info_),
                                   png_get_image_height(png_, info_), format));
    if (png_get_bit_depth(png_, info_) > 8) {
      return Invalid(
          "the PNG has 16 bits a sample, of which a frame would keep 8; send "
          "its values as an array");
    }
    rgb.resize(3 * format.width * format.height);
    return Try([&] { ReadRows(format, rgb.data()); });
  }

 private:
  void ReadRows(const FrameFormat& format, uint8_t* rgb) {
    png_set_expand(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const size_t row_bytes = 3 * format.width;
    if (png_get_rowbytes(png_, info_) != row_bytes)
      png_error(png_, "its pixels are of an unknown kind");
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t y = 0; y < format.height; ++y) {
        // With the last row, libpng inflates any surplus before it objects.
        allowance_ = 4 * row_bytes + (64 << 10);
        png_read_row(png_, rgb + y * row_bytes, nullptr);
        GiveWay();
      }
    }
    allowance_ = SIZE_MAX;
    png_read_end(png_, info_);
  }

  static void Supply(png_structp png, png_bytep bytes, size_t count) {
    PngReader& self = *static_cast<PngReader*>(png_get_io_ptr(png));
    if (count > self.unread_.size()) png_error(png, "it ends early");
    if (count > self.allowance_) png_error(png, "it has too much image data");
    self.allowance_ -= count;
    self.unread_.remove_prefix(
        self.unread_.copy(reinterpret_cast<char*>(bytes), count));
  }

  static void Fail(png_structp png, png_const_charp message) {
    auto& cause = static_cast<PngReader*>(png_get_error_ptr(png))->cause_;
    std::snprintf(cause.data(), cause.size(), "%s", message);
    png_longjmp(png, 1);
  }

  // libpng's errors jump out of `calls`, so it may own nothing.
  template <typename Calls>
  absl::Status Try(const Calls& calls) {
    // NOLINTNEXTLINE(*setjmp*,cert-err52*)
    if (setjmp(png_jmpbuf(png_)) != 0)
      return DamagedFrame("PNG", cause_.data());
    calls();
    return absl::OkStatus();
  }

  absl::string_view unread_;
  size_t allowance_ = SIZE_MAX;  // The bytes that libpng may still ask for.
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::array<char, 200> cause_{};
};

}  // namespace

absl::Status ReadPng(absl::string_view file, const FrameFormat& format,
                     std::vector<uint8_t>& rgb) {
  return PngReader(file).Read(format, rgb);
}

}  // namespace reflexd
