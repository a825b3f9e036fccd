#include "src/train/training_loop.hpp"

#include "src/train/non_finite.hpp"
#include "temper/parallel/stop_signals.hpp"
#include "temper/parallel/world.hpp"
#include "temper/train/evaluation.hpp"
#include "temper/train/metrics.hpp"

namespace temper {
namespace {

class TrainingLoop {
 public:
  explicit TrainingLoop(ReadyRun& run)
      : run_(run),
        config_(run.config),
        steps_(run.batches.schedule.steps()),
        metrics_({run.profiled.name, run.profiled.output_dir, steps_, run.facts, run.start.progress, run.resumed_from},
                 config_, run.engine) {}

  int run() {
    if (const int signal = take_steps()) {
      const std::string outcome =
          fmt::format("stopped by {} at step {}", StopSignals::name_of(signal), metrics_.settle().steps);
      log::info("{}. The same command resumes", outcome);
      metrics_.record_outcome(outcome);
      return signal;
    }
    metrics_.summarize();
    run_.result.save(run_.folder, run_.engine);
    metrics_.record_outcome("finished");
    return 0;
  }

  void record_failure(const std::exception& error) { metrics_.record_outcome(fmt::format("failed: {}", error.what())); }

 private:
  static bool is_due(int64_t number, int64_t every) { return every > 0 && number % every == 0; }

  // Returns the signal that stopped it, or 0.
  int take_steps() {
    const Profiler profiler(config_, run_.profiled);
    for (int64_t step = run_.start.progress.steps; step < steps_; ++step) {
      const Range range("step", step);
      const Batch batch = run_.batches.pack(step);
      const double rate = learning_rate(config_, step, steps_);
      run_.engine.step(step, batch, rate);
      metrics_.record(step, run_.batches.schedule.epoch_of(step), batch, rate);
      give_up_if_diverged();

      const bool is_best = evaluates_after(step) && evaluate_now();
      const int signal = step + 1 < steps_ ? StopSignals::agreed() : 0;
      if (signal != 0) log::info("{}: saving a checkpoint of step {}", StopSignals::name_of(signal), step + 1);
      if (signal != 0 || is_best || is_due(step + 1, config_.checkpoint.every_n_steps)) checkpoint();
      if (signal != 0) return signal;
    }
    return 0;
  }

  bool evaluates_after(int64_t step) const {
    if (run_.eval == nullptr) return false;
    const StepSchedule& schedule = run_.batches.schedule;
    const std::optional<int64_t>& every = config_.eval.every_n_steps;
    return step + 1 == steps_ ||
           (every ? is_due(step + 1, *every) : schedule.epoch_of(step + 1) != schedule.epoch_of(step));
  }

  // Returns whether this is a best that is to be kept.
  bool evaluate_now() {
    metrics_.settle();
    give_up_if_diverged();
    const bool is_best =
        metrics_.record_evaluation(evaluate(run_.engine, *run_.eval).loss) && config_.checkpoint.keep_best;
    if (is_best) run_.result.save(run_.folder, run_.engine, kBestFolder);
    return is_best;
  }

  void give_up_if_diverged() {
    const std::optional<Metrics::Divergence>& found = metrics_.divergence();
    if (!found) return;
    const std::string cause = find_first_bad_tensor(run_.engine, found->step, run_.batches.pack(found->step));
    throw RunError("{}. {}. Lower optimizer.lr, or check that the model's weights are finite", found->what, cause);
  }

  void checkpoint() {
    CheckpointInfo& info = run_.start;
    const Progress progress = metrics_.settle();
    give_up_if_diverged();
    if (info.identity.empty()) info.identity = run_.identify();
    CheckpointInfo now = info;
    now.progress = progress;
    const int64_t spared = config_.checkpoint.keep_best ? progress.best_step : 0;
    log::info("saved    {}",
              save_checkpoint(run_.profiled.output_dir, now, run_.engine, config_.checkpoint.keep, spared).string());
  }

  ReadyRun& run_;
  const Config& config_;
  int64_t steps_;
  Metrics metrics_;
};

}  // namespace

Batch Batches::pack(int64_t step) {
  const Range range("data");
  return pack_batch(dataset, schedule.examples(step), tokens_per_pass, row_multiple, own);
}

int64_t Batches::passes_from(int64_t first_step) {
  int64_t passes = 0;
  for (int64_t step = first_step; step < schedule.steps(); ++step) {
    passes += std::ssize(cut_into_passes(dataset, schedule.examples(step), tokens_per_pass, own.count)) / own.count;
  }
  return passes;
}

int run_to_the_end(ReadyRun& run) {
  const StopSignals signals;
  TrainingLoop loop(run);
  if (world::launched()) return loop.run();  // a rank that fails must not unwind; see main()
  try {
    return loop.run();
  } catch (const std::exception& error) {
    loop.record_failure(error);
    throw;
  }
}

}  // namespace temper
