// What the manual's fragments may take for granted.
#pragma once

#include <doctest/doctest.h>
#include <shardgrad/shardgrad.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "tests/support/scratch_folder.h"

/// Runs one page's fragments in an empty folder, and keeps what they print.
class Page {
 public:
  Page() {
    std::filesystem::current_path(folder_ / ".");
    shardgrad::manual_seed(0);
  }
  ~Page() {
    std::error_code ignored;
    std::filesystem::current_path(home_, ignored);
    std::cout.rdbuf(terminal_);
  }

  [[nodiscard]] std::string printed() const { return printed_.str(); }

 private:
  std::filesystem::path home_ = std::filesystem::current_path();
  testing::ScratchFolder folder_;
  std::stringbuf printed_;
  std::streambuf* terminal_ = std::cout.rdbuf(&printed_);
};

#define CHECK_PRINTED(text) CHECK_MESSAGE(printed().find(text) != std::string::npos, printed())
