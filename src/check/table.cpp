#include "src/check/table.hpp"

#include <algorithm>
#include <exception>

namespace temper::check {

// Returns how many tensors the case has.
int Table::attempt(OpCaseResult& result, DType dtype, int misaligned, const Body& body) {
  Fixture fixture(ops_, dtype, misaligned);
  try {
    body(fixture);
    fixture.expect_no_stray_writes();
  } catch (const std::exception& error) {
    result.failure = error.what();
    if (misaligned != Fixture::kAllAligned) result.failure += fmt::format(", with tensor {} misaligned", misaligned);
  }
  result.worst_error = std::max(result.worst_error, fixture.worst_error());
  return fixture.tensor_count();
}

void Table::run(std::string_view op, const Purpose& purpose, DType dtype, const Body& body) {
  if (op.find(filter_) == std::string_view::npos) return;
  if (purpose.kind == Purpose::Kind::full_size && size_ != OpTableSize::full) return;
  OpCaseResult result{.op = std::string(op), .why = fmt::format("{}, {}", purpose.text, name_of(dtype))};
  const int tensors = attempt(result, dtype, Fixture::kAllAligned, body);
  if (purpose.kind == Purpose::Kind::misaligned) {
    for (int i = 0; i < tensors && result.failure.empty(); ++i) attempt(result, dtype, i, body);
  }
  report_(result);
}

}  // namespace temper::check
