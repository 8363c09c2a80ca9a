#include <doctest/doctest.h>
#include <shardgrad/framework/op_sharding.h>

#include <algorithm>
#include <random>

namespace shardgrad {
namespace {

using namespace std::string_literals;
using doctest::Contains;
using Ints = std::vector<int64_t>;
using Ranges = std::vector<Range>;
using Type = OpSharding::Type;

OpSharding parse(const std::string& text) { return OpSharding::parse(text); }
OpSharding decode(const std::string& bytes) { return OpSharding::decode(bytes); }

std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16));
  }
  return bytes;
}

// Texts, and their messages as xla_data.proto lays them out.
const std::vector<std::pair<std::string, std::string>> kForms{
    {"{replicated}", ""},
    {"{maximal device=3}", "0801220103"},
    {"{unreduced shard_like 200}", "0806580160c8016801"},
    {"{devices=[1,3]<=[3]}", "08031a0201034a0103520100"},
    {"{devices=[3,2]<=[2,3]T(1,0) last_tile_dim_replicate}", "08031a02030230014a02020352020100"},
    {"{devices=[2,2]3,0,1,2 last_tile_dims={manual, replicated}}",
     "08031a02020222040300010242020400"},
    {"{{manual}, {replicated}}", "08022a0208042a00"},
    {"{replicated metadata={{}, {op_name=\"a\"}}}", "3a003a03120161"},
    {R"({replicated metadata={op_type="t" op_name="\303\251\'A\t\007" source_line=-3 )"
     R"(source_column=1 profile_type={1,2} deduplicated_name="d" scheduling_name="s" )"
     R"(stack_frame_id=3}})",
     "3a260a01741206c3a92741090720fdffffffffffffffff012a020102620164780382010173900101"},
};

TEST_SUITE("OpSharding") {
  TEST_CASE("text and bytes agree") {
    for (const auto& [text, hex] : kForms) {
      CHECK(parse(text).encode() == from_hex(hex));
      CHECK(parse(text).encoded_len() == hex.size() / 2);
      CHECK(decode(from_hex(hex)) == parse(text));
      CHECK(to_string(decode(from_hex(hex))) == text);
    }
    const OpSharding pair = parse("{{manual}, {manual}}");
    CHECK(to_string(OpSharding{.type = Type::tuple, .tuple_shardings = {pair, pair, pair}}) ==
          "{{manual}, {manual}, {manual}, {manual}, {manual}, /*index=5*/{manual}}");
  }

  TEST_CASE("order, spacing, comments and escapes do not matter") {
    CHECK(parse("\xEF\xBB\xBF {shard_as 1\r\n\tdevices = [2, 1] /* c */ <= [ 2 ] } // d") ==
          parse("{devices=[2,1]<=[2] shard_as 1}"));
    CHECK(parse(R"({manual metadata={op_name="\x41\101\u00e9\U0001F642 // ", op_type=""}})")
              .metadata[0]
              .op_name == "AAé🙂 // ");
  }

  TEST_CASE("bad text is refused with its cause") {
    const auto refuse = [](const std::string& text, const char* cause) {
      CHECK_THROWS_WITH_AS(parse(text), Contains(cause), FormatError);
    };
    refuse("{Replicated}", "at byte 1 ('Replicated}'): expected '}' or one of replicated");
    refuse("{replicated manual}", "the type is given twice");
    refuse("{manual device=0}", "manual takes no devices");
    refuse("{maximal}", "exactly one device");
    refuse("{devices=[1]0}", "several devices");
    refuse("{devices=[0]<=[0]}", "must be positive");
    refuse("{devices=[4]<=[2,2]T(0,0)}", "permutation");
    refuse("{devices=[4294967296,4294967296]<=[1]}", "limit of 1048576 devices");
    refuse("{maximal device=99999999999999999999}", "an integer from");
    refuse("{manual} /*", "never ends");
    refuse(R"({manual metadata={op_name="\q"}})", "escape");
    refuse("{mesh['x'=2], replicated}", "named form");
    refuse(std::string(100'000, '{'), "do not nest");
    for (const auto& [text, hex] : kForms) {
      for (size_t size = 0; size < text.size(); ++size) refuse(text.substr(0, size), "at byte");
    }
  }

  TEST_CASE("unpacked lists are read, and unknown fields are kept in place") {
    CHECK(decode(from_hex("0803180220012000")) == parse("{devices=[2]1,0}"));
    // A tile shape with a layout, metadata with field 8, and fields 20 to 22 of each fixed size.
    const std::string bytes = from_hex(
        "120c100b1a01052a020800320101"
        "3a0440077803"
        "a00105"
        "ad0101020304"
        "b1010102030405060708");
    const OpSharding sharding = decode(bytes);
    CHECK(sharding.tile_shape == ShapeProto{11, {5}, {}, {true}, from_hex("2a020800")});
    CHECK(sharding.metadata[0].stack_frame_id == 3);
    CHECK(sharding.encode() == bytes);
    CHECK(sharding != decode(bytes.substr(0, bytes.size() - 10)));
  }

  TEST_CASE("a named sharding or a new type is kept, and never taken for replicated") {
    for (const char* hex : {"720912070a050a01781002", "0809"}) {
      const OpSharding sharding = decode(from_hex(hex));
      CHECK(sharding.encode() == from_hex(hex));
      CHECK_THROWS_AS(sharding.validate({2}, 2), ShardingError);
      CHECK_THROWS_AS(static_cast<void>(to_string(sharding)), ShardingError);
      CHECK_THROWS_AS(static_cast<void>(to_mapping(sharding, cpu_mesh({{"x", 2}}))), ShardingError);
    }
  }

  TEST_CASE("merging and streams, which bad bytes leave as they were") {
    OpSharding sharding = decode(from_hex("08011202100b220103"));
    sharding.merge(from_hex("080312031a0107220104"));
    CHECK(sharding == OpSharding{.type = Type::other,
                                 .tile_shape = ShapeProto{11, {7}},
                                 .tile_assignment_devices = {3, 4}});
    CHECK_THROWS_AS(sharding.merge(from_hex("080422")), FormatError);
    CHECK(sharding.type == Type::other);

    const std::string stream = parse("{manual}").encode_length_delimited() + "\0\5\x08"s;
    std::string_view rest = stream;
    CHECK(stream.starts_with("\2\x08\4"));
    CHECK(OpSharding::decode_length_delimited(rest).type == Type::manual);
    CHECK(OpSharding::decode_length_delimited(rest).type == Type::replicated);
    CHECK_THROWS_AS(OpSharding::decode_length_delimited(rest), FormatError);
    CHECK(rest.size() == 2);
  }

  TEST_CASE("bad bytes, and those past a limit, are refused") {
    for (const char* hex : {"08", "00", "0f", "0a00", "2801", "1a0180", "1a818080801000", "a501"}) {
      CHECK_THROWS_AS(decode(from_hex(hex)), FormatError);
    }
    OpSharding nested;
    for (int depth = 0; depth < 101; ++depth) nested = {.tuple_shardings = {nested}};
    CHECK(decode(nested.tuple_shardings[0].encode()) == nested.tuple_shardings[0]);
    CHECK_THROWS_WITH_AS(decode(nested.encode()), Contains("100 levels"), FormatError);
    CHECK_THROWS_WITH_AS(decode("\x22\x81\x80\x40" + std::string((1 << 20) + 1, '\1')),
                         Contains("limit of 1048576"), FormatError);
    OpSharding huge = parse("{devices=[2]<=[2]}");
    huge.tile_assignment_dimensions = huge.iota_reshape_dims = {int64_t{1} << 40};
    CHECK_THROWS_WITH_AS(static_cast<void>(huge.devices()), Contains("limit"), ShardingError);
  }

  TEST_CASE("damaged bytes give a typed error or survive a round trip") {
    std::mt19937 random(5);
    const DeviceMesh mesh = cpu_mesh({{"x", 2}, {"y", 3}});
    for (int trial = 0; trial < 3000; ++trial) {
      std::string bytes = from_hex(kForms[1 + random() % (kForms.size() - 1)].second);
      bytes[random() % bytes.size()] = static_cast<char>(random() % (trial % 2 == 0 ? 8 : 256));
      OpSharding sharding;
      try {
        sharding = decode(bytes);
        static_cast<void>(to_string(sharding));
        static_cast<void>(to_mapping(sharding, mesh));
      } catch (const Error& error) {
        CHECK((dynamic_cast<const FormatError*>(&error) ||
               dynamic_cast<const ShardingError*>(&error)));
      }
      CHECK((decode(sharding.encode()) == sharding));
    }
  }

  TEST_CASE("devices and ranges") {
    const OpSharding sharding = parse("{devices=[3,1,2]<=[2,3]T(1,0) last_tile_dim_replicate}");
    CHECK(sharding.devices() == Ints{0, 3, 1, 4, 2, 5});
    CHECK(sharding.ranges({4, 2}, 4) == Ranges{{2, 4}, {0, 2}});
    CHECK(sharding.ranges({4, 2}, 2) == Ranges{{4, 4}, {0, 2}});
    CHECK_THROWS_AS(static_cast<void>(sharding.ranges({4, 2}, 6)), IndexError);
    CHECK(parse("{maximal device=1}").ranges({3}, 1) == Ranges{{0, 3}});
    CHECK(parse("{maximal device=1}").ranges({3}, 0) == Ranges{{0, 0}});
    CHECK(parse("{replicated}").ranges({3}, 7) == Ranges{{0, 3}});
    CHECK(parse("{devices=[1048576]<=[1024,1024]T(1,0)}").ranges({1 << 20}, 1) ==
          Ranges{{1024, 1025}});
  }

  TEST_CASE("validation") {
    const auto refuse = [](const std::string& text, const char* cause) {
      CHECK_THROWS_WITH_AS(parse(text).validate({6}, 3), Contains(cause), ShardingError);
    };
    CHECK_NOTHROW(parse("{devices=[3]2,0,1}").validate({6}, 3));
    refuse("{devices=[3]2,0,2}", "device 2 twice");
    refuse("{devices=[3]2,0,-1}", "device -1");
    refuse("{devices=[3]2,0}", "need 3 devices, not 2");
    refuse("{devices=[3]<=[6]}", "need 3 devices, not 6");
    refuse("{devices=[2]<=[2]}", "for 2 devices");
    refuse("{devices=[3,1]<=[3]}", "tiles 2 dimensions");
    refuse("{devices=[3]<=[3] last_tile_dims={manual, manual}}", "more subgroups");
    refuse("{maximal device=3}", "device 3");
    refuse("{{replicated}}", "tuple");
  }

  TEST_CASE("layouts export as XLA spells them") {
    const DeviceMesh mesh = cpu_mesh({{"x", 2}, {"one", 1}, {"y", 2}});
    const auto text = [](const DeviceMapping& mapping, const Shape& shape = {6, 8}) {
      return to_string(to_op_sharding({DType::float32, shape, mapping}));
    };
    CHECK(text(cpu()) == "{replicated}");
    CHECK(text({mesh, {Partial{}, Sharded{0}, Partial{}}}) == "{unreduced}");
    CHECK(text({mesh, {Replicated{}, Replicated{}, Sharded{1}}}) ==
          "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}");
    CHECK(text({mesh, {Unknown{}, Replicated{}, Partial{}}}) ==
          "{devices=[1,1,2,2]<=[4] last_tile_dims={manual, unreduced}}");
    const DeviceMapping twice = DeviceMapping::from_spec(mesh, {{"x", "y"}});
    CHECK(text(twice, {7}) == "{devices=[4]<=[4]}");
    CHECK_THROWS_WITH_AS(text(twice, {10}), Contains("holds 3:5, where XLA would put 3:6"),
                         ShardingError);
  }

  TEST_CASE("imports take any numbering of subgroups, and refuse what the mesh cannot say") {
    const DeviceMesh mesh = cpu_mesh({{"x", 2}, {"y", 3}});
    const auto import = [&](const std::string& text) { return to_mapping(parse(text), mesh); };
    CHECK(import("{devices=[2,3]2,0,1,4,5,3 last_tile_dim_replicate}") ==
          DeviceMapping(mesh, {Sharded{0}, Replicated{}}));
    CHECK(import("{devices=[3,2]4,1,0,3,2,5 last_tile_dims={unreduced, replicated}}") ==
          DeviceMapping(mesh, {Replicated{}, Partial{}}));
    CHECK(import("{manual}") == DeviceMapping(mesh, {Unknown{}, Unknown{}}));
    CHECK(import("{maximal device=4}") == DeviceMapping(cpu(4)));
    for (const char* text :
         {"{unknown}", "{devices=[3,2]<=[6]}", "{devices=[6]0,1,2,3,5,4}", "{devices=[4]<=[4]}",
          "{devices=[3,2]0,3,1,5,2,4 last_tile_dims={unreduced, replicated}}"}) {
      CHECK_THROWS_AS(import(text), ShardingError);
    }
    const DeviceMapping derived = to_mapping(parse("{devices=[3,1,2]5,4,3,2,1,0}"), mesh.devices());
    CHECK(to_string(derived.mesh()) == "DeviceMesh(dim0=3, dim2=2)");
    CHECK(derived.mesh().devices()[1] == cpu(4));
    CHECK_THROWS_WITH_AS(static_cast<void>(to_mapping(parse("{devices=[2,2,2,2,2,2,2,2,2]<=[512]}"),
                                                      std::vector(512, cpu()))),
                         Contains("9 mesh axes"), ShardingError);
  }

  TEST_CASE("random layouts keep their ranges there and back") {
    std::mt19937 random(7);
    const Shape shape{72, 36};
    for (int trial = 0; trial < 200; ++trial) {
      const DeviceMesh mesh = cpu_mesh({{"a", 2}, {"b", 3}, {"c", 2}, {"d", 3}});
      std::vector<std::string> names = mesh.axis_names();
      std::ranges::shuffle(names, random);
      std::vector<AxisNames> uses(4);  // Two dimensions, Partial and Replicated.
      for (const std::string& name : names) uses[random() % 4].push_back(name);
      const DeviceMapping mapping = DeviceMapping::from_spec(mesh, {uses[0], uses[1]}, uses[2]);
      const TensorLayout layout(DType::float32, shape, mapping);
      const OpSharding sharding = parse(to_string(to_op_sharding(layout)));
      CHECK(to_mapping(sharding, mesh) == mapping);
      const TensorLayout derived(DType::float32, shape, to_mapping(sharding, mesh.devices()));
      for (int64_t position = 0; position < mesh.size(); ++position) {
        const int id = derived.mapping().mesh().devices()[position].index();
        REQUIRE(sharding.ranges(shape, id) == layout.ranges(id));
        REQUIRE(derived.ranges(position) == layout.ranges(id));
      }
    }
  }
}

}  // namespace
}  // namespace shardgrad
