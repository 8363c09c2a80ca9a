#include <doctest/doctest.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/io.h>
#include <shardgrad/framework/views.h>

#include "tests/support/scratch_folder.h"

namespace shardgrad {
namespace {

using namespace std::string_literals;
using doctest::Contains;
using testing::ScratchFolder;

std::string file_of(const std::string& dict, const std::string& data, char version = 1) {
  const auto length = static_cast<uint32_t>(dict.size());
  return "\x93NUMPY"s + version + '\0' +
         std::string(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4) + dict + data;
}

std::string dict(const std::string& descr, const std::string& shape, bool fortran = false) {
  return "{'descr': '" + descr + "', 'fortran_order': " + (fortran ? "True" : "False") +
         ", 'shape': (" + shape + "), }";
}

Tensor load_bytes(const std::string& bytes) {
  return load_npy(ScratchFolder().write("x.npy", bytes));
}

TEST_SUITE("npy") {
  TEST_CASE("a saved file has the bytes that NumPy writes") {
    const ScratchFolder folder;
    const auto check = [&](const Tensor& x, std::string header, const std::string& data) {
      save_npy(folder / "x", x);
      header.resize(117, ' ');
      CHECK(folder.read("x") == file_of(header + '\n', data));
    };
    check(tensor({1.5F}, {}), dict("<f4", ""), "\0\0\xC0\x3F"s);
    check(tensor({true, false}, {2}), dict("|b1", "2,"), "\1\0"s);
    check(transpose(tensor<uint8_t>({1, 2, 3, 4}, {2, 2}), 0, 1), dict("|u1", "2, 2"), "\1\3\2\4");
    check(Tensor({0, 3}, DType::float16), dict("<f2", "0, 3"), "");
    CHECK_THROWS_WITH_AS(save_npy(folder / "x", Tensor({1}, DType::bfloat16)),
                         Contains("NumPy has no bfloat16"), ValueError);
  }

  TEST_CASE("versions, byte orders and spellings") {
    for (const char version : {'\1', '\2', '\3'}) {
      CHECK(load_bytes(file_of(dict(">f4", ""), "\x3F\xC0\0\0"s, version)).item<float>() == 1.5F);
    }
    CHECK(load_bytes(file_of(dict(">i8", "1,"), "\0\0\0\0\0\0\1\2"s)).item<int>() == 258);
    CHECK(load_bytes(file_of(dict(">i2", "2,"), "\xFF\xFE\1\0"s)).to_vector<int>() ==
          std::vector{-2, 256});
    const Tensor x = load_bytes(
        file_of("{ \"shape\":(1L,2L,),\r\n\"fortran_order\" :False,\"descr\":\"u1\"}", "\1\2more"));
    CHECK(x.spec() == TensorSpec{DType::uint8, {1, 2}});
    CHECK(x.to_vector<int>() == std::vector{1, 2});
  }

  TEST_CASE("Fortran order loads as row-major, with no second copy") {
    constexpr int kRows = 1500, kColumns = 2000;
    std::string data;
    for (int column = 0; column < kColumns; ++column) {
      for (int row = 0; row < kRows; ++row)
        data += static_cast<char>((row + 2 * column) % 101 - 50);
    }
    reset_peak_memory(cpu());
    const Tensor x = load_bytes(file_of(dict("|i1", "1500, 1, 2000", true), data));
    CHECK(memory_stats(cpu()).peak_bytes - memory_stats(cpu()).live_bytes <= 4 << 20);
    REQUIRE(x.spec() == TensorSpec{DType::int32, {kRows, 1, kColumns}});
    const int* values = x.unsafe_ptr<int>();
    int wrong = 0;
    for (int i = 0; i < kRows * kColumns; ++i) {
      wrong += values[i] != (i / kColumns + 2 * (i % kColumns)) % 101 - 50;
    }
    CHECK(wrong == 0);
  }

  TEST_CASE("a malformed file is refused by name and cause") {
    const auto refuse = [](const std::string& bytes, const char* cause) {
      CHECK_THROWS_WITH_AS(load_bytes(bytes), Contains(cause), FormatError);
      CHECK_THROWS_WITH(load_bytes(bytes), Contains("x.npy"));
    };
    refuse("1.5, 2.5, 3.5\n", "not .npy");
    refuse(file_of(dict("<f4", ""), "1234", 4), "version 4.0");
    refuse("\x93NUMPY\2\0\xFF\xFF\xFF\xFF"s, "limit is 1048576");
    refuse(file_of(dict("<f4", "1000000000000,"), "1234"), "needs 4000000000000 bytes");
    refuse(file_of(dict("<f4", "4294967296, 4294967296"), ""), "limit of 2^60");
    refuse(file_of(dict("<f4", "-1,"), ""), "a size from 0");
    refuse(file_of(dict("<c8", "0,"), ""), "'<c8' (complex64)");
    refuse(file_of(dict("|O", "0,"), ""), "object");
    refuse(file_of(dict("<", "0,"), ""), "dtype '<'");
    refuse(file_of("{'descr': [('a', '<f4')]}", ""), "structured");
    refuse(file_of("{'descr': '<f4', 'shape': ()}", "1234"), "no 'fortran_order'");
    refuse(file_of("{'shape': (), 'shape': ()}", ""), "repeated key 'shape'");

    const std::string header = dict("<f4", "1, 1");
    const std::string good = file_of(header, "1234");
    for (size_t size = 0; size < good.size(); ++size) refuse(good.substr(0, size), "cut short");
    for (size_t size = 0; size < header.size(); ++size) {
      refuse(file_of(header.substr(0, size), "1234"), "its header needs");
    }
  }
}

}  // namespace
}  // namespace shardgrad
