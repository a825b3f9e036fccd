#pragma once

#include "src/data/jinja.hpp"
#include "src/data/jinja_parser.hpp"

namespace temper::jinja {

struct Binding {
  int symbol;
  Value value;
};

Rendered evaluate(const Program& program, std::vector<Binding> globals, Scratch& scratch);

}  // namespace temper::jinja
