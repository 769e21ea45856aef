// What faults.c and faults.py share.
#include <stddef.h>

enum fault {
    NO_FAULT,
    ANY_ALLOCATION,
    // One that takes more memory than ever before, as under a limit on the process.
    PEAK_ALLOCATION,
    FAILED_CALL,
    KILL,
    SHORTENED_FILE
};

struct faults {
    enum fault kind;
    // The fault strikes when this reaches 0, and says what it struck.
    long countdown;
    const char *struck;
    size_t least_bytes;
    const char *path;
    int lacks_unnamed_files;
    int lacks_links;
    size_t live_bytes;
    size_t peak_bytes;
};

extern struct faults faults;

// Says whether the library is loaded.
int faults_watch(void);
