#pragma once

#include <shardgrad/backends/error.h>

#include <cctype>
#include <fstream>
#include <iostream>
#include <string>

namespace examples {

inline std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

/// To that file, or to standard output if the path is empty.
inline void write_output(const std::string& path, const std::string& text) {
  const bool written = path.empty() ? (std::cout << text << std::flush).good()
                                    : (std::ofstream(path) << text << std::flush).good();
  if (!written) throw shardgrad::IoError("cannot write " + (path.empty() ? "the output" : path));
}

}  // namespace examples
