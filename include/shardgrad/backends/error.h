#pragma once

#include <functional>
#include <stdexcept>
#include <string_view>

namespace shardgrad {

/// The base of everything that the library throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
/// A bad argument, shape or dtype.
struct ValueError : Error {
  using Error::Error;
};
/// An index or a dimension out of range.
struct IndexError : Error {
  using Error::Error;
};
/// A layout that is malformed, or does not suit what was asked of it.
struct ShardingError : Error {
  using Error::Error;
};
struct AutogradError : Error {
  using Error::Error;
};
struct DeviceError : Error {
  using Error::Error;
};
struct OutOfMemory : DeviceError {
  using DeviceError::DeviceError;
};
/// Malformed bytes or text.
struct FormatError : Error {
  using Error::Error;
};
struct IoError : Error {
  using Error::Error;
};

/// The library prints nothing unasked. A warning that was asked for goes to this handler, or to
/// stderr while there is none.
void set_warning_handler(std::function<void(std::string_view)> handler);

}  // namespace shardgrad
