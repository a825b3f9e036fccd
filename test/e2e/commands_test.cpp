#include "test/support/tiny_run.hpp"

namespace temper::testing {

TEST_CASE("commands: help, and words that are no command") {
  const ProgramResult help = run_program({"./train", "--help"});
  CHECK(help.status == 0);
  check_contains(help.out, {"CONFIG [key=value ...]", "config", "tokenize", "doctor"});
  check_contains(run_program({"./train", "doctor", "--help"}).out, {"--strict"});

  for (const auto& [words, message] :
       std::vector<std::pair<Words, std::string>>{{{}, "Usage"},
                                                  {{"docter"}, "Did you mean doctor?"},
                                                  {{"absent.toml"}, "absent.toml"},
                                                  {{"tokenize"}, "name a config file"},
                                                  {{"doctor", "--op"}, "--op needs a value"},
                                                  {{"doctor", "--device=tpu"}, "\"tpu\""},
                                                  {{"doctor", "--device=cpu", "--op=nothing"}, "matches no op"},
                                                  {{"doctor", "now"}, "unexpected argument \"now\""}}) {
    const ProgramResult result = run_program(Words{"./train"} + words);
    CHECK(result.status == 2);
    check_contains(result.err, {message});
  }
}

TEST_CASE("commands: config prints the resolved config, or every key") {
  check_contains(run_program({"./train", "config", "configs/llama2_7b_lora.toml", "lora.rank=16"}).out,
                 {"rank = 16", "warmup_steps = 100"});
  check_contains(run_program({"./train", "config", "--keys"}).out, {"memory.tokens_per_pass"});
}

TEST_CASE("commands: tokenize prints a data set that trains the same") {
  TinyRun tiny;
  const ProgramResult printed = run_program({"./train", "tokenize", tiny.config()});
  CHECK(printed.out == read_file(tiny.dir() / "rows.jsonl"));

  const ProgramResult cut = run_program({"./train", "tokenize", tiny.config(), "max_seq_len=20"});
  check_contains(cut.err, {"were cut to max_seq_len = 20", "1 of the rows had no token to learn"});
  CHECK(tiny.train({"dataset.path=" + tiny.dir().write("cut.jsonl", cut.out).string()}).weights() ==
        tiny.train({"max_seq_len=20"}).weights());
}

TEST_CASE("commands: doctor checks ops on the CPU") {
  const ProgramResult result = run_program({"./train", "doctor", "--device", "cpu", "--quick", "--op", "rope"});
  CHECK(result.status == 0);
  check_contains(result.out, {"ok    rope ", "ok    rope_backward", "Every check passed"});
}

}  // namespace temper::testing
