#pragma once

#include <shardgrad/backends/error.h>

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace examples {

/// A value in a JSON file, with a name for messages such as "decoder.decoders[2].type". A missing
/// value is null. Whatever does not fit is a FormatError.
class Setting {
 public:
  using Json = nlohmann::json;
  using Names = std::initializer_list<std::string_view>;

  Setting(const Json& json, std::string name) : json_(&json), name_(std::move(name)) {}

  [[nodiscard]] const Json& json() const { return *json_; }
  [[nodiscard]] bool is_set() const { return !json_->is_null(); }

  Setting operator[](const std::string& key) const {
    static const Json missing;
    const auto found = object().find(key);
    // A key is the file's own text, so it must not reach a terminal unescaped.
    const std::string quoted = Json(key).dump(-1, ' ', true);
    return {found == object().end() ? missing : found->second,
            (name_.empty() ? "" : name_ + ".") + quoted.substr(1, quoted.size() - 2)};
  }
  [[nodiscard]] Setting at(size_t index) const {
    return {array().at(index), name_ + "[" + std::to_string(index) + "]"};
  }
  [[nodiscard]] std::vector<Setting> elements() const {
    std::vector<Setting> elements;
    elements.reserve(array().size());
    for (size_t i = 0; i < array().size(); ++i) elements.push_back(at(i));
    return elements;
  }

  [[nodiscard]] const Json::object_t& object() const {
    if (!json_->is_object()) refuse("must be an object");
    return json_->get_ref<const Json::object_t&>();
  }
  [[nodiscard]] const Json::array_t& array() const {
    if (!json_->is_array()) refuse("must be an array");
    return json_->get_ref<const Json::array_t&>();
  }
  [[nodiscard]] const std::string& text_or_empty() const {
    if (!json_->is_string()) refuse("must be a string");
    return json_->get_ref<const std::string&>();
  }
  [[nodiscard]] const std::string& text() const {
    if (text_or_empty().empty()) refuse("must not be empty");
    return text_or_empty();
  }
  [[nodiscard]] bool flag(bool if_missing = false) const {
    if (is_set() && !json_->is_boolean()) refuse("must be true or false");
    return is_set() ? json_->get<bool>() : if_missing;
  }
  [[nodiscard]] int32_t number() const {
    if (!is_number(*json_)) refuse("must be an integer from 0 to " + std::to_string(INT32_MAX));
    return json_->get<int32_t>();
  }
  static bool is_number(const Json& json) {
    return json.is_number_unsigned() && json.get<uint64_t>() <= INT32_MAX;
  }

  /// The text, which must be one of those.
  const std::string& one_of(Names choices) const {
    if (std::ranges::count(choices, text()) == 0) {
      std::string list;
      for (const std::string_view choice : choices) list.append(list.empty() ? "" : ", ") += choice;
      refuse("only these are implemented: " + list);
    }
    return text();
  }
  /// Refuses all but null and the value that means the same.
  void require_default(const Json& same = nullptr) const {
    if (is_set() && *json_ != same) refuse("only " + same.dump() + " is implemented");
  }
  /// Refuses an object that has another key, so that no setting is ignored.
  void allow_keys(Names keys) const {
    for (const auto& [key, value] : object()) {
      if (std::ranges::count(keys, key) == 0)
        (*this)[key].refuse("that setting is not implemented");
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    const std::string value = !is_set()                ? "missing or null"
                              : json_->is_structured() ? std::string("an ") + json_->type_name()
                                                       : json_->dump(-1, ' ', true).substr(0, 200);
    throw shardgrad::FormatError((name_.empty() ? "it" : name_) + " is " + value + ", but " +
                                 reason);
  }

 private:
  const Json* json_;
  std::string name_;
};

}  // namespace examples
