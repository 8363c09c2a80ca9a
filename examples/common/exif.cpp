#include <fstream>

#include "common/exif.h"

namespace examples {

namespace {

// EXIF data is a small TIFF file: a byte order, and then where its table of 12-byte entries is.
int orientation_in(std::string_view tiff) {
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
      value = value * 256 + static_cast<uint8_t>(tiff[at + (tiff[0] == 'M' ? i : bytes - 1 - i)]);
    return value;
  };
  constexpr size_t kOrientationTag = 0x0112;
  const size_t table = number(4, 4);
  for (size_t i = 0; i < number(table, 2); ++i) {
    const size_t entry = table + 2 + 12 * i;
    if (number(entry, 2) == kOrientationTag) return static_cast<int>(number(entry + 8, 2));
  }
  return 1;
}

int orientation_of(const std::filesystem::path& path) {
  constexpr std::string_view kExif("Exif\0\0", 6);
  constexpr int kMarker = 0xFF, kStart = 0xD8, kExifSegment = 0xE1, kPixels = 0xDA;
  std::ifstream file(path, std::ios::binary);
  if (file.get() != kMarker || file.get() != kStart) return 1;
  while (file.get() == kMarker) {
    const int kind = file.get();
    const int high = file.get();
    const int length = high * 256 + file.get();  // It counts its own two bytes.
    if (kind == kPixels || length < 2) break;
    std::string data(length - 2, '\0');
    file.read(data.data(), length - 2);
    if (kind == kExifSegment && data.starts_with(kExif))
      return orientation_in(std::string_view(data).substr(kExif.size()));
  }
  return 1;
}

}  // namespace

shardgrad::Tensor upright(const shardgrad::Tensor& pixels, const std::filesystem::path& path) {
  switch (orientation_of(path)) {
    case 2: return flip(pixels, 1);
    case 3: return flip(pixels, {0, 1});
    case 4: return flip(pixels, 0);
    case 5: return transpose(pixels, 0, 1);
    case 6: return flip(transpose(pixels, 0, 1), 1);
    case 7: return flip(transpose(pixels, 0, 1), {0, 1});
    case 8: return flip(transpose(pixels, 0, 1), 0);
    default: return pixels;
  }
}

}  // namespace examples
