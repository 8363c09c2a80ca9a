#include "common/exif.h"

#include <doctest/doctest.h>

#include "tests/support/scratch_folder.h"

namespace examples {
namespace {

using namespace shardgrad;
using namespace std::string_literals;

// The start of a JPEG: a segment of another kind, and then EXIF data with two entries.
std::string header(char orientation, bool is_big_endian) {
  const std::string tiff = is_big_endian
                               ? "MM\0*\0\0\0\x08\0\x02\x01\x00\0\x03\0\0\0\x01\0\x03\0\0"s +
                                     "\x01\x12\0\x03\0\0\0\x01\0"s + orientation + "\0\0"s
                               : "II*\0\x08\0\0\0\x02\0\x00\x01\x03\0\x01\0\0\0\x03\0\0\0"s +
                                     "\x12\x01\x03\0\x01\0\0\0"s + orientation + "\0\0\0"s;
  return "\xFF\xD8\xFF\xE0\0\x04..\xFF\xE1\0"s + static_cast<char>(tiff.size() + 8) + "Exif\0\0"s +
         tiff;
}

TEST_CASE_FIXTURE(testing::ScratchFolder, "a photograph is turned as its camera noted") {
  const auto turned = [&](const std::string& bytes) {
    write("photo.jpg", bytes);
    return upright(reshape(arange(6), {2, 3, 1}), path() / "photo.jpg").to_vector<int>();
  };
  // What Pillow's exif_transpose makes of the rows 0 1 2 and 3 4 5.
  const std::vector<std::vector<int>> wanted{
      {0, 1, 2, 3, 4, 5}, {2, 1, 0, 5, 4, 3}, {5, 4, 3, 2, 1, 0}, {3, 4, 5, 0, 1, 2},
      {0, 3, 1, 4, 2, 5}, {3, 0, 4, 1, 5, 2}, {5, 2, 4, 1, 3, 0}, {2, 5, 1, 4, 0, 3}};
  for (const bool is_big_endian : {false, true}) {
    for (char i = 0; i < 8; ++i) CHECK(turned(header(i + 1, is_big_endian)) == wanted[i]);
    CHECK(turned(header(9, is_big_endian)) == wanted[0]);
    for (size_t size = 0; size < 40; ++size)
      CHECK(turned(header(6, is_big_endian).substr(0, size)) == wanted[0]);
  }
}

}  // namespace
}  // namespace examples
