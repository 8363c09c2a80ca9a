#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  context.setCout(&std::cerr);  // Each page takes std::cout for itself.
  return context.run();
}
