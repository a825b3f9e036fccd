#include "temper/data/dataset.hpp"

#include <algorithm>
#include <exception>

#include "src/data/dataset_files.hpp"
#include "src/data/row_format.hpp"
#include "src/data/row_source.hpp"
#include "src/data/stored_dataset.hpp"
#include "temper/core/log.hpp"
#include "temper/core/random.hpp"
#include "temper/core/text.hpp"

namespace temper {
namespace {

// Rows of random tokens, each made when it is read.
class SyntheticDataset : public Dataset {
 public:
  explicit SyntheticDataset(const DatasetOptions& options)
      : key_(options.seed, RandomUse::synthetic_data),
        rows_(options.config.synthetic_rows),
        length_(static_cast<int>(options.max_seq_len)),
        vocabulary_(options.vocabulary) {}

  int64_t size() const override { return rows_; }
  int length(int64_t /*index*/) const override { return length_; }
  int target_count(int64_t /*index*/) const override { return length_ - 1; }

  void read(int64_t index, Example& out) const override {
    const RandomKey row = key_[index];
    out.ids.resize(length_);
    for (int i = 0; i < length_; ++i) out.ids[i] = static_cast<int32_t>(row.bits(i) % vocabulary_);
    out.labels = out.ids;
  }

 private:
  RandomKey key_;
  int64_t rows_;
  int length_;
  uint64_t vocabulary_;
};

// Reads files a batch of rows at a time. Threads encode a batch's rows, and the results, errors included, are then
// taken in file order, so nothing depends on the number of threads.
class DatasetLoader {
 public:
  explicit DatasetLoader(const DatasetOptions& options) : options_(options) {}

  void read(const DatasetFile& file) {
    const std::unique_ptr<RowSource> source = open_rows(file.path, file.name);
    const int64_t rows_before = rows();
    std::error_code no_size;  // as for a pipe
    const auto file_bytes = static_cast<double>(fs::file_size(file.path, no_size));
    double bytes = 0;
    for (std::vector<Job> batch; !(batch = next_batch(*source)).empty();) {
      if (format_ == nullptr && !batch[0].error) choose_format(source->parse(batch[0].raw));
#pragma omp parallel for schedule(dynamic) num_threads(options_.threads)
      for (Job& job : batch) encode(*source, job);
      for (const Job& job : batch) {
        take(job);
        bytes += static_cast<double>(job.raw.text.size());
      }
      progress_.update(no_size ? 0 : bytes / file_bytes, fmt::format("{} rows", format_count(rows())));
    }
    if (rows() == rows_before) throw InputError("{}: the file is empty: it has no rows", file.name);
    result_.files.push_back(file.name);
  }

  LoadedDataset finish() && {
    if (examples_->size() == 0) {
      throw InputError("{}: nothing to learn: {}", options_.config.path, why_nothing_to_learn());
    }
    result_.examples = std::move(examples_);
    return std::move(result_);
  }

 private:
  struct Job {
    RawRow raw;
    std::exception_ptr error;
    Example example;
    bool cut = false;
    int64_t first_target = 0;  // before the cut; 0 if there is none
    std::vector<std::string> unused_columns;
  };

  int64_t rows() const { return examples_->size() + result_.dropped_rows; }

  // A fault in the file becomes the batch's last job, so that a fault in an earlier row is reported first.
  static std::vector<Job> next_batch(RowSource& source) {
    constexpr size_t kBatchRows = 4096;
    constexpr size_t kBatchBytes = 8 * kMiB;
    std::vector<Job> batch;
    try {
      for (size_t bytes = 0; bytes < kBatchBytes && batch.size() < kBatchRows;) {
        std::optional<RawRow> raw = source.next();
        if (!raw) break;
        bytes += raw->text.size();
        batch.push_back({.raw = std::move(*raw)});
      }
    } catch (const InputError&) {
      batch.push_back({.error = std::current_exception()});
    }
    return batch;
  }

  void choose_format(const Row& first) {
    const DatasetFormat asked = options_.config.format;
    result_.format = asked == DatasetFormat::automatic ? detect_format(first) : asked;
    format_ = make_row_format(result_.format, options_);
  }

  void encode(const RowSource& source, Job& job) const noexcept {
    if (job.error) return;
    try {
      const Row row = source.parse(job.raw);
      job.example = format_->encode(row);
      job.unused_columns = row.columns_except(format_->fields());
      auto& [ids, labels] = job.example;
      for (int64_t i = 1; i < std::ssize(labels) && job.first_target == 0; ++i) {
        if (labels[i] != kNoLabel) job.first_target = i;
      }
      job.cut = std::ssize(ids) > options_.max_seq_len;
      if (job.cut) {
        ids.resize(options_.max_seq_len);
        labels.resize(options_.max_seq_len);
      }
    } catch (...) {
      job.error = std::current_exception();
    }
  }

  void take(const Job& job) {
    constexpr size_t kMostUnusedColumns = 100;
    if (job.error) std::rethrow_exception(job.error);
    std::vector<std::string>& unused = result_.unused_columns;
    for (const std::string& column : job.unused_columns) {
      if (unused.size() < kMostUnusedColumns && std::ranges::count(unused, column) == 0) unused.push_back(column);
    }
    result_.cut_rows += job.cut ? 1 : 0;
    if (job.first_target > 0 && job.first_target < options_.max_seq_len) {
      examples_->append(job.example);
      return;
    }
    ++result_.dropped_rows;
    if (job.first_target == 0) return;
    ++rows_cut_before_target_;
    shortest_prompt_ = std::min(shortest_prompt_, job.first_target);
  }

  std::string why_nothing_to_learn() const {
    if (rows_cut_before_target_ == 0) {
      return fmt::format("in each of its {} rows, {}", format_count(rows()), format_->why_no_targets());
    }
    return fmt::format(
        "max_seq_len = {} cuts off every answer ({} of {} rows have one); the shortest prompt has {} tokens",
        options_.max_seq_len, format_count(rows_cut_before_target_), format_count(rows()), shortest_prompt_);
  }

  const DatasetOptions& options_;
  std::unique_ptr<RowFormat> format_;
  std::unique_ptr<StoredDataset> examples_ = std::make_unique<StoredDataset>();
  LoadedDataset result_;
  int64_t rows_cut_before_target_ = 0;
  int64_t shortest_prompt_ = INT64_MAX;
  log::ProgressBar progress_{"reading data"};
};

}  // namespace

LoadedDataset load_dataset(const DatasetOptions& options) {
  const Config::Dataset& config = options.config;
  if (options.max_seq_len < 2) {
    throw InputError("max_seq_len = {} leaves nothing to learn: it takes one token to predict the next",
                     options.max_seq_len);
  }
  if (config.format == DatasetFormat::synthetic) {
    return {.examples = std::make_unique<SyntheticDataset>(options), .format = config.format};
  }
  if (config.path.empty()) throw InputError("dataset.path is not set: give a file, a glob, a folder or a hub data set");

  const DatasetFiles files = find_dataset_files(config.path);
  DatasetLoader loader(options);
  for (const DatasetFile& file : files.read) loader.read(file);
  LoadedDataset loaded = std::move(loader).finish();
  if (loaded.files != std::vector{config.path}) log::info("data: read {}", quote_list(loaded.files));
  if (!files.left_out.empty()) log::info("data: left out {}", quote_list(files.left_out));
  if (!loaded.unused_columns.empty()) log::info("data: columns not used: {}", quote_list(loaded.unused_columns));
  return loaded;
}

}  // namespace temper
