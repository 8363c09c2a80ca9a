#include <doctest/doctest.h>
#include <shardgrad/framework/creation.h>
#include <shardgrad/framework/io.h>
#include <shardgrad/framework/local_map.h>
#include <shardgrad/framework/views.h>

#include <cmath>
#include <random>

#include "framework/io/safetensors.h"
#include "tests/support/scratch_folder.h"

namespace shardgrad {
namespace {

using namespace std::string_literals;
using doctest::Contains;
using testing::ScratchFolder;
using Ints = std::vector<int64_t>;

std::string file_of(const std::string& header, const std::string& data = "") {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

StateDict load_bytes(const std::string& bytes) {
  return load_safetensors(ScratchFolder().write("x.safetensors", bytes));
}

TEST_SUITE("safetensors") {
  TEST_CASE("a saved file has a padded header, and aligned tensors with no gaps") {
    const ScratchFolder folder;
    save_safetensors(folder / "x", {{"a", tensor<uint8_t>({7}, {})}, {"b", tensor({1.5F}, {1})}},
                     {{"k", "\"\n"}});
    CHECK(folder.read("x") == file_of(R"({"__metadata__":{"k":"\"\n"},)"
                                      R"("a":{"data_offsets":[4,5],"dtype":"U8","shape":[]},)"
                                      R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[1]}}   )",
                                      "\0\0\xC0\x3F\7"s));
    CHECK(detail::SafetensorsReader(folder / "x").metadata() == detail::Metadata{{"k", "\"\n"}});
  }

  TEST_CASE("scalars, empty and unaligned tensors, spaces and any names are legal") {
    const StateDict tensors = load_bytes(
        file_of("{" + entry("f", "F32", "1", "3,7") + "," + entry("\\u00e9", "U8", "3", "0,3") +
                    "," + entry("", "F32", "0,3", "3,3") + "," + entry("重", "F32", "", "7,11") +
                    R"(,"__metadata__":null}   )",
                "\1\2\3\0\0\xC0\x3F\0\0\0\xC0"s));
    CHECK(tensors.at("é").to_vector<int>() == std::vector{1, 2, 3});
    CHECK(tensors.at("f").item<float>() == 1.5F);
    CHECK(tensors.at("").shape() == Shape{0, 3});
    CHECK(tensors.at("重").shape() == Shape{});
    CHECK(tensors.at("重").item<float>() == -2);
    CHECK(load_bytes(file_of("{}")).empty());
  }

  TEST_CASE("each stored type gives its values") {
    const auto check = [](const std::string& type, DType dtype, const Ints& values) {
      const std::string header = "{" + entry("x", type, std::to_string(values.size()), "0,4") + "}";
      const Tensor x = load_bytes(file_of(header, "\0\x40\x40\xC0"s)).at("x");
      CHECK(x.dtype() == dtype);
      CHECK(x.to_vector<int64_t>() == values);
    };
    check("BOOL", DType::boolean, {0, 1, 1, 1});
    check("I8", DType::int32, {0, 64, 64, -64});
    check("I16", DType::int32, {0x4000, 0xC040 - 0x10000});
    check("U16", DType::int32, {0x4000, 0xC040});
    check("U32", DType::int64, {0xC0404000});
    check("I32", DType::int32, {0xC0404000 - 0x100000000});
    check("F16", DType::float16, {2, -2});
    check("BF16", DType::bfloat16, {2, -3});
  }

  TEST_CASE("8-bit floats load exactly") {
    const auto check = [](const std::string& type, const std::vector<double>& wanted) {
      const std::string codes = "\0\1\x08\x3C\x7B\x7C\x7E\x7F\x80\xFC\xFF"s;
      const Tensor x =
          load_bytes(file_of("{" + entry("x", type, "11", "0,11") + "}", codes)).at("x");
      CHECK(x.dtype() == DType::bfloat16);
      const std::vector<double> got = x.to_vector<double>();
      for (size_t i = 0; i < codes.size(); ++i) {
        INFO(type, ", element ", i, ": ", got[i]);
        const bool same = got[i] == wanted[i] && std::signbit(got[i]) == std::signbit(wanted[i]);
        CHECK((std::isnan(wanted[i]) ? std::isnan(got[i]) : same));
      }
    };
    check("F8_E4M3", {0, 0x1p-9, 0x1p-6, 1.5, 352, 384, 448, NAN, -0.0, -384, NAN});
    check("F8_E5M2", {0, 0x1p-16, 0x1p-13, 1, 57344, INFINITY, NAN, NAN, -0.0, -INFINITY, NAN});
    check("F8_E4M3FNUZ", {0, 0x1p-10, 0x1p-7, 0.75, 176, 192, 224, 240, NAN, -192, -240});
    check("F8_E5M2FNUZ",
          {0, 0x1p-17, 0x1p-14, 0.5, 28672, 32768, 49152, 57344, NAN, -32768, -57344});
    check("F8_E8M0",
          {0x1p-127, 0x1p-126, 0x1p-119, 0x1p-67, 0.0625, 0.125, 0.5, 1, 2, 0x1p125, NAN});
  }

  TEST_CASE("U64 loads as int64 where it fits") {
    const std::string header = "{" + entry("x", "U64", "1", "0,8") + "}";
    const std::string ones(7, '\xFF');
    CHECK(load_bytes(file_of(header, ones + '\x7F')).at("x").item<int64_t>() == INT64_MAX);
    CHECK_THROWS_WITH_AS(load_bytes(file_of(header, ones + '\xFF')),
                         Contains("18446744073709551615"), FormatError);
  }

  TEST_CASE("a header's length may look like the start of another format") {
    for (const size_t length : {0x3C, 0x0280, 0x010280, 0x088B1F}) {
      CHECK(load_bytes(file_of("{}" + std::string(length - 2, ' '))).empty());
    }
  }

  TEST_CASE("a malformed file is refused by name and cause, before any tensor is allocated") {
    const auto refuse = [](const std::string& bytes, const char* cause) {
      reset_peak_memory(cpu());
      CHECK_THROWS_WITH_AS(load_bytes(bytes), Contains(cause), FormatError);
      CHECK_THROWS_WITH(load_bytes(bytes), Contains("x.safetensors"));
      CHECK(memory_stats(cpu()).peak_bytes == memory_stats(cpu()).live_bytes);
    };
    const auto with = [](const std::string& other, size_t bytes) {
      return file_of("{" + entry("a", "U8", "4", "0,4") + "," + other + "}", std::string(bytes, 0));
    };
    refuse("", "cut short");
    refuse(std::string(16, '\xFF'), "header length");
    refuse(with(entry("b", "F32", "2,3", "4,20"), 20), "needs 24 bytes");
    refuse(with(entry("b", "F32", "1", "8,4"), 8), "reversed");
    refuse(with(entry("b", "F32", "1", "2,6"), 6), "'a' and 'b' overlap");
    refuse(with(entry("b", "F32", "1", "6,10"), 10), "gap of 2 bytes");
    refuse(with(entry("b", "F32", "1", "4,8"), 9), "belong to no tensor");
    refuse(with(entry("b", "U8", "1000000000000", "4,1000000000004"), 8), "past the end");
    refuse(with(entry("b", "U8", "4294967296,4294967296", "4,4"), 4), "limit of 2^60");
    refuse(with(entry("b", "U8", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "4,5"), 5), "limit is 16");
    refuse(with(entry("b", "U8", "-1", "4,5"), 5), "needs 'shape'");
    refuse(with(entry("b", "U8", "1.5", "4,5"), 5), "needs 'shape'");
    refuse(with(entry("b", "U8", "1", "4"), 5), "needs 2 data_offsets");
    refuse(with(entry("b", "C64", "1", "4,12"), 12), "dtype 'C64'");
    refuse(with(entry("\\u0061", "U8", "1", "4,5"), 5), "'a' appears twice");
    refuse(with(R"("b\u001b":3)", 4), R"('b\x1b' needs a 'dtype')");
    refuse(with(R"("__metadata__":{"step":3})", 4), "'step' is not a string");
    refuse(with("\"b\":" + std::string(100'000, '['), 4), "limit of 32 levels");
    refuse(with("\"\xFF\":{}", 4), "not valid JSON");
    refuse(file_of("[]"), "not an object");
  }

  TEST_CASE("a header past the limit is refused unread") {
    const ScratchFolder folder;
    const auto path = folder.write("x", "\0\0\0\x10\0\0\0\0"s);
    std::filesystem::resize_file(path, 0x10000008);
    CHECK_THROWS_WITH_AS(static_cast<void>(load_safetensors(path)), Contains("limit is 100000000"),
                         FormatError);
  }

  TEST_CASE("a damaged file is a FormatError, or still has as many bytes") {
    const std::string good =
        file_of("{" + entry("a", "I16", "2,1", "0,4") + "," + entry("b", "F32", "", "4,8") + "}",
                "12345678");
    std::mt19937 random(3);
    for (int trial = 0; trial < 300; ++trial) {
      std::string bytes = good;
      bytes[random() % bytes.size()] = "0129-,:[]{}\" a"[random() % 15];
      try {
        int64_t count = 0;
        for (const auto& [name, x] : load_bytes(bytes)) count += x.numel();
        CHECK(count == 3);
      } catch (const FormatError& error) {
        CHECK(std::string(error.what()).starts_with("load_safetensors: "));
      }
    }
  }

  TEST_CASE("any dtype, strides and layout saves its global values") {
    const ScratchFolder folder;
    const DeviceMesh mesh = cpu_mesh({{"x", 2}, {"y", 3}});
    const Tensor x = reshape(arange(0, 10), {2, 5});
    StateDict saved{{"transposed", transpose(x, 0, 1)},
                    {"expanded", expand(x(1, Slice{1, 5, 2}), {3, 2})},
                    {"uneven", x.to(DeviceMapping(mesh, {Sharded{1}, Sharded{0}}))},
                    {"partial", from_locals({DType::int64, {2, 5}, {mesh, {Partial{}, Partial{}}}},
                                            Tensors(6, x))}};
    for (int i = 0; i <= static_cast<int>(DType::float64); ++i) {
      saved[to_string(static_cast<DType>(i))] = x.to(static_cast<DType>(i));
    }
    save_safetensors(folder / "x", saved);
    const StateDict loaded = load_safetensors(folder / "x");
    REQUIRE(loaded.size() == saved.size());
    for (const auto& [name, value] : saved) {
      CHECK(loaded.at(name).spec() == value.spec());
      CHECK(loaded.at(name).to_vector<double>() == value.to_vector<double>());
    }
    CHECK(loaded.at("partial")(1, 4).item<int>() == 54);
  }

  TEST_CASE("saving needs a few megabytes, and loading one copy") {
    const ScratchFolder folder;
    const Tensor x = transpose(reshape(arange(0, 2'100'000), {700'000, 3}), 0, 1);
    const int64_t before = memory_stats(cpu()).live_bytes;
    reset_peak_memory(cpu());
    save_safetensors(folder / "x", {{"x", x}});
    CHECK(memory_stats(cpu()).peak_bytes - before <= 4 << 20);
    const Tensor loaded = load_safetensors(folder / "x").at("x");
    CHECK(memory_stats(cpu()).peak_bytes == memory_stats(cpu()).live_bytes);
    CHECK((loaded.to_vector<int64_t>() == x.to_vector<int64_t>()));
  }

  TEST_CASE("what the format cannot hold is refused, and leaves the old file") {
    const ScratchFolder folder;
    const auto path = folder.write("x", "old");
    const Tensor x = ones({2});
    const Tensor unknown = from_locals(
        {DType::float32, {2}, DeviceMapping(cpu_mesh({{"x", 2}}), {Unknown{}})}, {x, x});
    CHECK_THROWS_AS(save_safetensors(path, {{"__metadata__", x}}), ValueError);
    CHECK_THROWS_AS(save_safetensors(path, {{"\xFF", x}}), ValueError);
    CHECK_THROWS_AS(save_safetensors(path, {}, {{"k", "\xC3"}}), ValueError);
    CHECK_THROWS_WITH_AS(save_safetensors(path, {{"w", Tensor()}}), Contains("'w'"), ValueError);
    CHECK_THROWS_AS(save_safetensors(path, {{"a", x}, {"b", unknown}}), ShardingError);
    CHECK(folder.read("x") == "old");
    CHECK(folder.names().size() == 1);
  }

  TEST_CASE("a window is that slice of the tensor") {
    const ScratchFolder folder;
    const Tensor x = reshape(arange(0, 24), {2, 3, 4});
    save_safetensors(folder / "x", {{"x", x}});
    const detail::SafetensorsReader reader(folder / "x");
    std::mt19937 random(1);
    for (int trial = 0; trial < 200; ++trial) {
      Shape start;
      Tensor expected = x;
      for (int64_t dim = 0; dim < 3; ++dim) {
        start.push_back(static_cast<int64_t>(random() % 2));
        const auto count = static_cast<int64_t>(random() % (x.size(dim) - start[dim] + 1));
        expected = narrow(expected, dim, start[dim], count);
      }
      std::vector<int64_t> values(expected.numel());
      read_array(detail::host_array(values.data(), DType::int64, expected.shape()), start,
                 reader.file(), reader.entry("x"));
      CHECK(values == expected.to_vector<int64_t>());
    }
    CHECK_THROWS_AS(static_cast<void>(reader.read("y")), FormatError);
  }

  TEST_CASE("an index names the file of each tensor") {
    const ScratchFolder folder;
    save_safetensors(folder / "1.safetensors", {{"a", full({}, 1)}, {"b", full({}, -1)}});
    save_safetensors(folder / "2.safetensors", {{"b", full({}, 2)}});
    const auto load = [&](const std::string& index) {
      return load_safetensors(folder.write("m.index.json", index));
    };
    const StateDict tensors = load(
        "\xEF\xBB\xBF{\"metadata\": {\"total_size\": 16},\r\n"
        R"("weight_map": {"a": "1.safetensors", "b": "./2.safetensors"}})");
    CHECK(tensors.at("a").item<int>() == 1);
    CHECK(tensors.at("b").item<int>() == 2);
    const auto one = [](const std::string& file) { return R"({"weight_map":{"a":)" + file + "}}"; };
    CHECK_THROWS_WITH_AS(load(one(R"("2.safetensors")")), Contains("no such tensor"), FormatError);
    CHECK_THROWS_WITH_AS(load(one(R"("3.safetensors")")), Contains("3.safetensors"), IoError);
    CHECK_THROWS_WITH_AS(load(one(R"("x/../../1")")), Contains("index's folder"), FormatError);
    CHECK_THROWS_AS(load(one('"' + (folder / "1.safetensors").string() + '"')), FormatError);
    CHECK_THROWS_WITH_AS(load(one("1")), Contains("not a string"), FormatError);
    CHECK_THROWS_WITH_AS(load("{}"), Contains("weight_map"), FormatError);
  }
}

}  // namespace
}  // namespace shardgrad
