#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>

// It needs <cstdio> before it.
#include <jpeglib.h>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/frames/readers.h"

namespace reflexd {
namespace {

// Each scan costs a pass over the frame, however few bytes it has. Encoders
// write about ten.
constexpr int kMaxScans = 32;

class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = Fail;
    // libjpeg only warns of missing or senseless data, and makes pixels up.
    errors_.emit_message = [](j_common_ptr jpeg, int level) {
      if (level < 0) Fail(jpeg);
    };
    progress_.progress_monitor = [](j_common_ptr jpeg) {
      JpegReader& self = Of(jpeg);
      if (self.has_too_many_scans()) self.Leave();
      GiveWay();
    };
  }
  JpegReader(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }

  absl::Status Read(absl::string_view file, const FrameFormat& format,
                    std::vector<uint8_t>& rgb) {
    RETURN_IF_ERROR(Try([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_.progress = &progress_;
      jpeg_mem_src(&jpeg_, reinterpret_cast<const uint8_t*>(file.data()),
                   file.size());
      jpeg_read_header(&jpeg_, TRUE);
    }));
    RETURN_IF_ERROR(
        CheckFrameSize(jpeg_.image_width, jpeg_.image_height, format));
    // Nothing tells where arithmetic coding has been cut short.
    if (jpeg_.arith_code != FALSE ||
        (jpeg_.num_components != 1 && jpeg_.num_components != 3)) {
      return Invalid(
          "the JPEG has arithmetic coding, or is neither grey nor in three "
          "colours; send a baseline JPEG");
    }
    jpeg_.out_color_space = JCS_RGB;
    RETURN_IF_ERROR(Try([&] { jpeg_start_decompress(&jpeg_); }));
    if (!HasAllScans()) return DamagedFrame("JPEG", "a scan is missing");
    rgb.resize(3 * format.width * format.height);
    return Try([&] {
      while (jpeg_.output_scanline < jpeg_.output_height) {
        JSAMPROW row = &rgb[3 * format.width * jpeg_.output_scanline];
        jpeg_read_scanlines(&jpeg_, &row, 1);
      }
      jpeg_finish_decompress(&jpeg_);
    });
  }

 private:
  static JpegReader& Of(j_common_ptr jpeg) {
    return *static_cast<JpegReader*>(jpeg->client_data);
  }

  static void Fail(j_common_ptr jpeg) {
    jpeg->err->format_message(jpeg, Of(jpeg).cause_.data());
    Of(jpeg).Leave();
  }

  // libjpeg's errors jump out of `calls`, so it may own nothing.
  template <typename Calls>
  absl::Status Try(const Calls& calls) {
    if (setjmp(exit_) != 0) return Failure();  // NOLINT(*setjmp*,cert-err52*)
    calls();
    return absl::OkStatus();
  }
  void Leave() { std::longjmp(exit_, 1); }  // NOLINT(*setjmp*,cert-err52*)

  absl::Status Failure() const {
    if (!has_too_many_scans()) return DamagedFrame("JPEG", cause_.data());
    return Invalid("the JPEG has more than %d scans; send a baseline JPEG",
                   kMaxScans);
  }

  bool has_too_many_scans() const {
    return jpeg_.input_scan_number > kMaxScans;
  }

  // A file that ends neatly between two scans draws no warning.
  bool HasAllScans() const {
    for (int i = 0; i < jpeg_.num_components; ++i) {
      if (jpeg_.comp_info[i].quant_table == nullptr) return false;
      if (jpeg_.progressive_mode != FALSE &&
          std::ranges::count(jpeg_.coef_bits[i], 0) != DCTSIZE2)
        return false;
    }
    return true;
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf exit_{};
  std::array<char, JMSG_LENGTH_MAX> cause_{};
};

}  // namespace

absl::Status ReadJpeg(absl::string_view file, const FrameFormat& format,
                      std::vector<uint8_t>& rgb) {
  return JpegReader().Read(file, format, rgb);
}

}  // namespace reflexd
