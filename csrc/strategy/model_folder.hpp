// Decides from a model's files whether the strategy is meant for it. tritonbatch/_strategy.py
// applies the same rules, so that the model knows what to expect.
#pragma once

#include <dirent.h>
#include <regex.h>
#include <unistd.h>

#include <cinttypes>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace tritonbatch::strategy {

constexpr char kImport[] = "^[ \t]*(import|from)[ \t]([^#]*[ \t,])?tritonbatch([^A-Za-z0-9_]|$)";

struct Path {
  char text[PATH_MAX];

  // A path that is too long becomes empty, which names no file.
  Path(const char* folder, const char* name) {
    if (std::snprintf(text, sizeof text, "%s/%s", folder, name) >= PATH_MAX) text[0] = '\0';
  }
};

inline bool holds_a_strategy(const char* folder) {
  return access(Path(folder, "batchstrategy.so").text, F_OK) == 0;
}

inline bool has_matching_line(const Path& path, const regex_t& pattern) {
  FILE* file = std::fopen(path.text, "re");
  if (!file) return false;
  char* line = nullptr;
  size_t capacity = 0;
  bool found = false;
  while (!found && getline(&line, &capacity, file) >= 0) {
    // Some editors on Windows start a file with a byte-order mark.
    const char* start = std::strncmp(line, "\xEF\xBB\xBF", 3) == 0 ? line + 3 : line;
    found = regexec(&pattern, start, 0, nullptr, 0) == 0;
  }
  std::free(line);
  std::fclose(file);
  return found;
}

// Tells whether a Python file that lies directly in the folder imports tritonbatch.
inline bool imports_tritonbatch(const char* folder) {
  regex_t pattern;
  if (regcomp(&pattern, kImport, REG_EXTENDED | REG_NOSUB) != 0) return false;
  bool found = false;
  if (DIR* listing = opendir(folder)) {
    for (const dirent* entry = readdir(listing); entry && !found; entry = readdir(listing)) {
      const char* suffix = std::strrchr(entry->d_name, '.');
      found = suffix && std::strcmp(suffix, ".py") == 0 &&
              has_matching_line(Path(folder, entry->d_name), pattern);
    }
    closedir(listing);
  }
  regfree(&pattern);
  return found;
}

// A copy in the model's own folders was put there for that model. Without one, Triton has loaded
// the copy in the backend's folder, as it does for every model of that backend. That copy leaves
// other people's models as they are.
inline bool wants_the_strategy(const char* model_folder, uint64_t version) {
  char number[24];
  std::snprintf(number, sizeof number, "%" PRIu64, version);
  const Path version_folder(model_folder, number);
  return holds_a_strategy(version_folder.text) || holds_a_strategy(model_folder) ||
         imports_tritonbatch(version_folder.text);
}

}  // namespace tritonbatch::strategy
