// NVRTC and hipRTC, which build the source with g++ into a shared object, and its loading.
//
// The suites ask for tens of thousands of specialized kernels, for which g++ would need
// hours. So those of a family share one object, in which the masks are variables.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <utility>

#include "machine.h"

namespace {

constexpr int COMPILATION_FAILED = 6;
// An image is a text: this line, the path of the shared object, and the definitions of constants.
constexpr std::string_view MAGIC = "emulated image\n";
constexpr std::string_view DEFINITION = "#define PX_FIXED_";

struct Program {
    std::string source, log, image;
};

std::string contents(const std::filesystem::path &path) {
    std::stringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

bool run(std::vector<std::string> words, const std::string &log) {
    std::vector<char *> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string &word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    // Only PATH, so that the compiler does not inherit a preloaded sanitizer.
    std::string path = "PATH=" + setting("PATH");
    char *environment[] = {path.data(), nullptr};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    pid_t child = 0;
    int status = -1;
    if (posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environment) == 0)
        waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

std::string name_for(const std::string &content) {
    return std::to_string(std::hash<std::string>()(content));
}

std::filesystem::path own_path() {
    Dl_info self;
    require(dladdr(reinterpret_cast<void *>(emulator_barrier), &self) != 0,
            "the emulator cannot find itself");
    return std::filesystem::canonical(self.dli_fname);
}

// Takes the definitions of constants from the start of the source.
std::string take_definitions(std::string &source) {
    size_t end = 0;
    while (source.compare(end, DEFINITION.size(), DEFINITION) == 0)
        end = source.find('\n', end) + 1;
    std::string definitions = source.substr(0, end);
    source.erase(0, end);
    return definitions;
}

Constants parse_definitions(const std::string &text) {
    const auto mask = [&](const std::string &name) {
        const size_t at = text.find(name);
        return at == text.npos ? ~0u
                               : unsigned(std::stoul(text.substr(at + name.size()), nullptr, 0));
    };
    Constants constants{{}, mask("_KERNELS "), mask("_DTYPES "), mask("_OPS ")};
    for (size_t at = text.find(" FIX("); at != text.npos; at = text.find(" FIX(", at + 1)) {
        char *rest = nullptr;
        const size_t index = std::strtoul(text.c_str() + at + 5, &rest, 0);
        constants.words.emplace_back(index, std::strtoull(rest + 1, nullptr, 0));
    }
    return constants;
}

// Whether to compile a kernel with its constants, as a real compiler would.
bool is_sampled(const std::string &definitions, const std::string &options) {
    const std::string interval = setting("EMULATOR_SPECIALIZE");
    if (interval.empty()) return false;
    static std::set<std::string> seen;
    const auto held = lock_machine();
    const std::string kernel = options + std::to_string(parse_definitions(definitions).kernels);
    return seen.insert(kernel).second ||
           std::hash<std::string>()(definitions + options) % std::stoul(interval) == 0;
}

// Returns whether the object is there afterwards.
bool build(const std::string &source, std::vector<std::string> words,
           const std::filesystem::path &object, std::string &log) {
    if (std::filesystem::exists(object)) return true;
    std::filesystem::create_directories(object.parent_path());
    std::string folder = object.parent_path() / "draft-XXXXXX";
    require(mkdtemp(folder.data()), "no temporary folder");
    std::ofstream(folder + "/kernels.cpp") << source;
    words.insert(words.end(), {folder + "/kernels.cpp", own_path(), "-o", folder + "/kernels.so"});
    const bool built = run(words, folder + "/log");
    if (built) std::filesystem::rename(folder + "/kernels.so", object);
    log = contents(folder + "/log");
    std::filesystem::remove_all(folder);
    return built;
}

int compile(Program *program, int count, const char *const *options, const std::string &target) {
    const std::filesystem::path home = own_path().parent_path();
    std::vector<std::string> words = {"g++",
                                      "-shared",
                                      "-fPIC",
                                      "-fno-gnu-unique",
                                      "-fno-strict-aliasing",
                                      "-fno-exceptions",
                                      "-include",
                                      home / "shim.h"};
#ifdef __SANITIZE_ADDRESS__
    words.insert(words.end(), {"-O0", "-g1", "-fsanitize=address,alignment,bounds",
                               "-fno-sanitize-recover", "--param=asan-stack=0"});
#else
    words.emplace_back("-Og");
#endif
    bool has_target = false;
    std::string all_options;
    for (int index = 0; index < count; index++) {
        const std::string option = options[index];
        all_options += option + "\n";
        if (option == target)
            has_target = true;
        else if (option != "-default-device" && option != "--fmad=false")
            words.push_back(option);
    }
    // Without one NVRTC gives no cubin, and hipRTC needs a file that may not be installed.
    require(has_target, "no option names the current card's architecture");
    if (target == "--gpu-architecture=sm_90a") words.emplace_back("-D__CUDA_ARCH_FEAT_SM90_ALL");
    if (const std::string folder = setting("EMULATOR_PROGRAMS"); !folder.empty()) {
        const std::string stem = folder + "/" + name_for(all_options + program->source);
        std::ofstream(stem + ".cu") << program->source;
        std::ofstream(stem + ".options") << all_options;
    }

    std::string source = program->source, definitions = take_definitions(source);
    if (is_sampled(definitions, all_options)) source.insert(0, std::exchange(definitions, ""));
    if (!definitions.empty()) words.emplace_back("-DEMULATED_CONSTANTS");
    std::string key = source;
    for (const std::string &word : words) key += word;
    const std::filesystem::path object = home / "cache" / "objects" / (name_for(key) + ".so");
    const bool built = build(source, words, object, program->log);
    program->image = std::string(MAGIC) + object.string() + "\n" + definitions + '\0';
    const auto held = lock_machine();
    counters.compilations++;
    return built ? 0 : COMPILATION_FAILED;
}

std::string nvrtc_target() {
    const auto held = lock_machine();
    const int capability = 10 * cuda_card().major + cuda_card().minor;
    return "--gpu-architecture=sm_" + std::to_string(capability) + (capability == 90 ? "a" : "");
}

std::string hiprtc_target() { return std::string("--offload-arch=") + hip_card().architecture; }

int give_bytes(char *out, const std::string &bytes, size_t terminator) {
    std::memcpy(out, bytes.c_str(), bytes.size() + terminator);
    return 0;
}

} // namespace

#define COMPILER(prefix, Code)                                                                     \
    int prefix##Version(int *major, int *minor) {                                                  \
        return give(major, injects("newer-compiler") ? 13 : 12) + give(minor, 4);                  \
    }                                                                                              \
    int prefix##CreateProgram(Program **out, const char *source, const char *, int,                \
                              const char *const *, const char *const *) {                          \
        return give(out, new Program{source, "", ""});                                             \
    }                                                                                              \
    int prefix##CompileProgram(Program *program, int count, const char *const *options) {          \
        return compile(program, count, options, prefix##_target());                                \
    }                                                                                              \
    int prefix##DestroyProgram(Program **program) {                                                \
        delete *program;                                                                           \
        return give<Program *>(program, nullptr);                                                  \
    }                                                                                              \
    int prefix##GetProgramLogSize(Program *program, size_t *out) {                                 \
        return give(out, program->log.size() + 1);                                                 \
    }                                                                                              \
    int prefix##GetProgramLog(Program *program, char *out) {                                       \
        return give_bytes(out, program->log, 1);                                                   \
    }                                                                                              \
    int prefix##Get##Code##Size(Program *program, size_t *out) {                                   \
        return give(out, program->image.size());                                                   \
    }                                                                                              \
    int prefix##Get##Code(Program *program, char *out) {                                           \
        return give_bytes(out, program->image, 0);                                                 \
    }

extern "C" {
COMPILER(nvrtc, CUBIN)
COMPILER(hiprtc, Code)

int nvrtcGetNumSupportedArchs(int *out) { return give(out, 2); }
int nvrtcGetSupportedArchs(int *out) { return give(out, 80) + give(out + 1, 90); }
// Every emulated card has an architecture of its own, so nothing asks for PTX.
int nvrtcGetPTXSize(Program *, size_t *) { return COMPILATION_FAILED; }
int nvrtcGetPTX(Program *, char *) { return COMPILATION_FAILED; }
}

Status load_module(const void *image, Module **out) {
    require_no_capture();
    if (starves("hungry-module")) return OUT_OF_MEMORY;
    const std::string text = static_cast<const char *>(image);
    if (text.compare(0, MAGIC.size(), MAGIC) != 0) return INVALID_IMAGE;
    const size_t end = text.find('\n', MAGIC.size());
    // Objects stay loaded, because the suites open and close many devices.
    void *library =
        dlopen(text.substr(MAGIC.size(), end - MAGIC.size()).c_str(), RTLD_NOW | RTLD_NODELETE);
    if (!library) return INVALID_IMAGE;
    *out =
        new Module{library, std::make_shared<Constants>(parse_definitions(text.substr(end))), {}};
    counters.live_objects++;
    return SUCCESS;
}

Status unload_module(Module *module) {
    dlclose(module->library);
    delete module;
    counters.live_objects--;
    return SUCCESS;
}

Status find_kernel(Module *module, const char *name, const Function **out) {
    const auto *kernel = static_cast<const EmulatedKernel *>(dlsym(module->library, name));
    *out = &(module->functions[name] = {kernel, module->constants});
    return kernel ? SUCCESS : NOT_FOUND;
}

Status launch(Card &card, const Function *function, const unsigned (&grid)[3],
              const unsigned (&block)[3], const void *arguments, Stream *stream) {
    const EmulatedKernel *kernel = function->kernel;
    const std::shared_ptr<const Constants> constants = function->constants;
    require(grid[0] > 0 && uint64_t(grid[0]) * block[0] < uint64_t(1) << 32,
            "the grid is empty, or has 2^32 threads");
    require(grid[1] * grid[2] * block[1] * block[2] == 1, "only one dimension is emulated");
    if (starves("hungry-launch")) return OUT_OF_MEMORY;
    require(kernel->argument_bytes <= 4096, "a kernel's arguments exceed 4 KiB");
    require(kernel->warp == unsigned(card.warp), "the kernel was compiled for another warp width");
    std::vector<uint64_t> copied((kernel->argument_bytes + 7) / 8);
    std::memcpy(copied.data(), arguments, kernel->argument_bytes);
    for (const auto &[index, value] : constants->words)
        require(copied.at(index) == value, "the kernel was specialized for other arguments");
    counters.launches++;
    return enqueue(card, stream, [=, blocks = grid[0], threads = block[0]] {
        emulator_position->kernels = constants->kernels;
        emulator_position->dtypes = constants->dtypes;
        emulator_position->ops = constants->ops;
        run_grid(*kernel, blocks, threads, copied.data());
    });
}
