// Preloaded, it stands between the library and the C runtime: it counts the library's memory, and
// makes one of its allocations or system calls go wrong. Calls from elsewhere pass untouched.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)
#include "faults.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *block, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);
void __libc_free(void *block);

struct faults faults;

static uintptr_t code_start, code_end;
#define IS_LIBRARY ((uintptr_t)__builtin_return_address(0) - code_start < code_end - code_start)

static int find_code(struct dl_phdr_info *object, size_t size, void *user) {
    (void)size, (void)user;
    for (int index = 0; strstr(object->dlpi_name, "libpulsatrix") && index < object->dlpi_phnum;
         index++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[index];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
        code_start = object->dlpi_addr + segment->p_vaddr;
        code_end = code_start + segment->p_memsz;
        return 1;
    }
    return 0;
}

int faults_watch(void) { return dl_iterate_phdr(find_code, NULL); }

static bool is_due(const char *call) {
    if (__atomic_sub_fetch(&faults.countdown, 1, __ATOMIC_RELAXED) != 0) return false;
    faults.struck = call;
    return true;
}

enum { BUCKETS = 65521 };
static struct block {
    void *address;
    size_t bytes;
    struct block *next;
} *blocks[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *remember(void *address, size_t bytes) {
    struct block *block = address ? __libc_malloc(sizeof *block) : NULL;
    if (!block) return address;
    pthread_mutex_lock(&lock);
    struct block **bucket = &blocks[(uintptr_t)address % BUCKETS];
    *block = (struct block){address, bytes, *bucket};
    *bucket = block;
    faults.live_bytes += bytes;
    if (faults.live_bytes > faults.peak_bytes) faults.peak_bytes = faults.live_bytes;
    pthread_mutex_unlock(&lock);
    return address;
}

static void forget(const void *address) {
    if (!code_end) return;
    pthread_mutex_lock(&lock);
    struct block **link = &blocks[(uintptr_t)address % BUCKETS];
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct block *block = *link;
    if (block) {
        faults.live_bytes -= block->bytes;
        *link = block->next;
    }
    pthread_mutex_unlock(&lock);
    __libc_free(block);
}

static bool refuses(size_t bytes) {
    const bool is_peak = faults.live_bytes + bytes > faults.peak_bytes;
    const bool counts =
        faults.kind == ANY_ALLOCATION || (faults.kind == PEAK_ALLOCATION && is_peak);
    if (!counts || bytes < faults.least_bytes || !is_due("an allocation")) return false;
    errno = ENOMEM;
    return true;
}

void *malloc(size_t bytes) {
    if (!IS_LIBRARY) return __libc_malloc(bytes);
    return refuses(bytes) ? NULL : remember(__libc_malloc(bytes), bytes);
}

void *calloc(size_t count, size_t bytes) {
    if (!IS_LIBRARY) return __libc_calloc(count, bytes);
    return refuses(count * bytes) ? NULL : remember(__libc_calloc(count, bytes), count * bytes);
}

size_t malloc_usable_size(void *block);

void *realloc(void *block, size_t bytes) {
    if (!IS_LIBRARY) return __libc_realloc(block, bytes);
    if (bytes > malloc_usable_size(block) && refuses(bytes)) return NULL;
    forget(block);
    return remember(__libc_realloc(block, bytes), bytes);
}

int posix_memalign(void **out, size_t alignment, size_t bytes) {
    const bool is_library = IS_LIBRARY;
    *out = is_library && refuses(bytes) ? NULL : __libc_memalign(alignment, bytes);
    if (is_library) remember(*out, bytes);
    return *out ? 0 : ENOMEM;
}

void free(void *block) {
    forget(block);
    __libc_free(block);
}

static bool fails(const char *call) {
    if (faults.kind < FAILED_CALL || !is_due(call)) return false;
    if (faults.kind == KILL) kill(getpid(), SIGKILL);
    if (faults.kind == SHORTENED_FILE) return truncate(faults.path, 4096) != 0;
    errno = EIO;
    return true;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
static void *map(bool is_library, void *at, size_t bytes, int access, int flags, int file,
                 off_t offset) {
    if (is_library && refuses(bytes)) return (void *)-1;
    void *address = (void *)syscall(SYS_mmap, at, bytes, access, flags, file, offset);
    if (!is_library || address == (void *)-1) return address;
    if (file >= 0 && faults.kind == SHORTENED_FILE) fails("mmap");
    return remember(address, bytes);
}
// NOLINTEND(performance-no-int-to-ptr)

void *mmap(void *at, size_t bytes, int access, int flags, int file, off_t offset) {
    return map(IS_LIBRARY, at, bytes, access, flags, file, offset);
}

void *mmap64(void *at, size_t bytes, int access, int flags, int file, off_t offset) {
    return map(IS_LIBRARY, at, bytes, access, flags, file, offset);
}

int munmap(void *address, size_t bytes) {
    forget(address);
    return (int)syscall(SYS_munmap, address, bytes);
}

#define PASS(name, type, failure, parameters, arguments)                                           \
    type name parameters {                                                                         \
        __typeof__(name) *next;                                                                    \
        *(void **)&next = dlsym(RTLD_NEXT, #name);                                                 \
        return IS_LIBRARY && fails(#name) ? (failure) : next arguments;                            \
    }

// clang-format off
PASS(read, ssize_t, -1, (int file, void *to, size_t bytes), (file, to, bytes))
PASS(pread64, ssize_t, -1, (int file, void *to, size_t bytes, off64_t at), (file, to, bytes, at))
PASS(write, ssize_t, -1, (int file, const void *from, size_t bytes), (file, from, bytes))
PASS(writev, ssize_t, -1, (int file, const struct iovec *from, int count), (file, from, count))
PASS(fchmod, int, -1, (int file, mode_t mode), (file, mode))
PASS(chmod, int, -1, (const char *path, mode_t mode), (path, mode))
PASS(opendir, DIR *, NULL, (const char *path), (path))
PASS(readlink, ssize_t, -1, (const char *path, char *to, size_t bytes), (path, to, bytes))
PASS(mkdir, int, -1, (const char *path, mode_t mode), (path, mode))
PASS(rename, int, -1, (const char *from, const char *to), (from, to))
PASS(unlink, int, -1, (const char *path), (path))
PASS(unlinkat, int, -1, (int folder, const char *path, int flags), (folder, path, flags))
PASS(linkat, int, -1, (int old_folder, const char *from, int folder, const char *to, int flags),
     (old_folder, from, folder, to, flags))
PASS(pthread_create, int, EAGAIN,
     (pthread_t *out, const pthread_attr_t *options, void *(*run)(void *), void *user),
     (out, options, run, user))
// clang-format on

// What a killed process wrote stays in the page cache, so the tests need not wait for the disk.
int fsync(int file) {
    if (IS_LIBRARY) return fails("fsync") ? -1 : 0;
    return (int)syscall(SYS_fsync, file);
}

int symlink(const char *target, const char *path) {
    if (IS_LIBRARY && faults.lacks_links) errno = EPERM;
    if (IS_LIBRARY && (faults.lacks_links || fails("symlink"))) return -1;
    return (int)syscall(SYS_symlinkat, target, AT_FDCWD, path);
}

int open64(const char *path, int flags, ...) {
    const unsigned bits = (unsigned)flags, unnamed = O_TMPFILE;
    const bool is_unnamed = (bits & unnamed) == unnamed;
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = (bits & (unsigned)O_CREAT) || is_unnamed ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (IS_LIBRARY && ((is_unnamed && faults.lacks_unnamed_files) || fails("open"))) return -1;
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
