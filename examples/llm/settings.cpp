#include "llm/settings.h"

#include <shardgrad/backends/error.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace examples {
namespace {

using Json = nlohmann::json;
using shardgrad::FormatError;

constexpr uint64_t kMostBytes = 64 << 20;
// Copying and printing JSON recurse.
constexpr int kMostDepth = 64;

bool is_deeper(const Json& json, int depth) {
  const auto is_too_deep = [&](const Json& part) { return is_deeper(part, depth - 1); };
  return json.is_structured() && (depth == 0 || std::any_of(json.begin(), json.end(), is_too_deep));
}

Json parse_object(std::istream& text, const std::string& name) {
  try {
    Json json = Json::parse(text);
    if (json.is_object() && !is_deeper(json, kMostDepth)) return json;
  } catch (const Json::parse_error& error) {  // Its own text may quote megabytes, of any bytes.
    throw FormatError(name + " is cut off, or is not JSON in UTF-8, at byte " +
                      std::to_string(error.byte));
  } catch (const Json::out_of_range&) {
    throw FormatError(name + " has a number that is too large");
  }
  throw FormatError(name + " is not a JSON object of at most 64 levels");
}

Json read_object(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || !is_regular_file(path)) throw shardgrad::IoError("cannot read " + path.string());
  if (file_size(path) > kMostBytes) throw FormatError(path.string() + " is larger than 64 MiB");
  return parse_object(file, path.string());
}

void refuse_repeated_keys(std::istream& text, const std::string& name) {
  using Event = Json::parse_event_t;
  std::vector<std::set<std::string>> open;  // The keys of each object that has not ended.
  const auto watch = [&](int /*depth*/, Event event, const Json& parsed) {
    if (event == Event::object_start) open.emplace_back();
    if (event == Event::object_end) open.pop_back();
    if (event == Event::key && !open.back().insert(parsed.get<std::string>()).second) {
      throw FormatError(name + ": the key " + parsed.dump().substr(0, 100) + " is repeated");
    }
    // To keep the values would take quadratic time.
    return event == Event::object_start || event == Event::array_start || event == Event::key;
  };
  std::ignore = Json::parse(text, watch);
}

std::string range(const char* kind, double least, double most) {
  std::ostringstream text;
  text.precision(15);
  text << kind << " from " << least << " to " << most;
  return text.str();
}

}  // namespace

struct Settings::Object {
  Json json;

  const Json& operator[](const std::string& key) const {
    static const Json null;
    return json.contains(key) ? json[key] : null;
  }
};

Settings::Settings(std::shared_ptr<const Object> object, std::string where)
    : object_(std::move(object)), where_(std::move(where)) {}

Settings::Settings(const std::filesystem::path& path)
    : Settings(std::make_shared<Object>(Object{read_object(path)}), path.string() + ": ") {}

Settings Settings::parse(const std::string& text, const std::string& name) {
  std::istringstream first(text), second(text);
  Json json = parse_object(first, name);
  refuse_repeated_keys(second, name);
  return {std::make_shared<Object>(Object{std::move(json)}), name + ": "};
}

std::optional<Settings> Settings::header_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  uint64_t size = 0;
  if (!file.read(reinterpret_cast<char*>(&size), sizeof size) || size > kMostBytes) return {};
  std::string text(size, ' ');
  file.read(text.data(), std::ssize(text));
  Json json = Json::parse(text, nullptr, false);
  if (!json.is_object() || is_deeper(json, kMostDepth)) return {};
  return Settings(std::make_shared<Object>(Object{std::move(json)}), path.string() + ": ");
}

bool Settings::has(const std::string& key) const { return !(*object_)[key].is_null(); }

bool Settings::is_null(const std::string& key) const {
  return object_->json.contains(key) && !has(key);
}

int64_t Settings::integer(const std::string& key, int64_t least, int64_t most,
                          std::optional<int64_t> fallback) {
  read_.insert(key);
  const Json& value = (*object_)[key];
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value.get<double>() < least || value.get<double>() > most ||
      value != value.get<int64_t>()) {
    refuse(key, range("an integer", least, most));
  }
  return value.get<int64_t>();
}

double Settings::number(const std::string& key, double least, double most,
                        std::optional<double> fallback) {
  read_.insert(key);
  const Json& value = (*object_)[key];
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || value < least || value > most) {
    refuse(key, range("a number", least, most));
  }
  return value.get<double>();
}

bool Settings::boolean(const std::string& key, bool fallback) {
  read_.insert(key);
  if (!has(key)) return fallback;
  if (!(*object_)[key].is_boolean()) refuse(key, "true or false");
  return (*object_)[key].get<bool>();
}

std::string Settings::text(const std::string& key, const std::optional<std::string>& fallback) {
  read_.insert(key);
  if (!has(key) && fallback) return *fallback;
  if (!(*object_)[key].is_string()) refuse(key, "a string");
  return (*object_)[key].get<std::string>();
}

std::string Settings::choice(const std::string& key, const std::vector<std::string>& known,
                             const std::optional<std::string>& fallback) {
  std::string value = text(key, fallback);
  if (std::ranges::count(known, value) == 0) {
    refuse(key, "one of those that are implemented: " + Json(known).dump());
  }
  return value;
}

std::vector<int64_t> Settings::integers(const std::string& key) {
  read_.insert(key);
  std::vector<int64_t> values;
  for (const Json& value : (*object_)[key]) {  // A number is a range of one, and a null of none.
    if (!value.is_number_integer()) refuse(key, "an integer or a list of them");
    values.push_back(value.get<int64_t>());
  }
  return values;
}

std::vector<std::string> Settings::texts(const std::string& key) {
  read_.insert(key);
  std::vector<std::string> values;
  for (const Json& value : (*object_)[key]) {
    if (!value.is_string()) refuse(key, "a list of strings");
    values.push_back(value.get<std::string>());
  }
  return values;
}

Settings Settings::object(const std::string& key) {
  read_.insert(key);
  if (has(key) && !(*object_)[key].is_object()) refuse(key, "an object");
  return {std::make_shared<Object>(Object{has(key) ? (*object_)[key] : Json::object()}),
          where_ + key + "."};
}

bool Settings::is_usual(const std::string& key, const std::string& value) {
  if (has(key) && (*object_)[key] != Json::parse(value)) return false;
  read_.insert(key);
  return true;
}

void Settings::require(const std::string& key, const std::string& value) {
  if (!is_usual(key, value)) refuse(key, value + ", since nothing else is implemented");
}

void Settings::skip(const std::vector<std::string>& keys) {
  read_.insert(keys.begin(), keys.end());
}

std::vector<std::string> Settings::unread() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->json.items()) {
    if (!item.value().is_null() && !read_.contains(item.key())) keys.push_back(item.key());
  }
  return keys;
}

void Settings::refuse_unread() const {
  std::string keys;
  for (const std::string& key : unread()) keys += (keys.empty() ? "" : ", ") + key;
  if (keys.empty()) return;
  throw FormatError(where_ + keys.substr(0, 300) +
                    ": not implemented; remove a key only if the model does not depend on it");
}

void Settings::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& item : object_->json.items()) {
    if (std::ranges::count(keys, item.key()) > 0) continue;
    throw FormatError(where_ + item.key().substr(0, 100) + " is an unknown key; the keys are " +
                      Json(keys).dump());
  }
}

void Settings::refuse(const std::string& key, const std::string& needed) const {
  const std::string given = has(key) ? (*object_)[key].dump(-1, ' ', true) : "missing";
  throw FormatError(where_ + key + " is " + given.substr(0, 100) + ", but must be " + needed);
}

std::string Settings::dump(const std::vector<std::string>& keys, const std::string& text) const {
  Json json = object_->json;
  for (const std::string& key : keys) json[key] = text;
  return json.dump(2) + '\n';
}

std::string Settings::quoted(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace examples
