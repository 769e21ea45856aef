// Wine 8 lacks this DLL of Windows 10, from which Rust's standard library takes random bytes.

#include <stddef.h>

// RtlGenRandom of advapi32.dll.
unsigned char SystemFunction036(void *buffer, unsigned bytes);

int ProcessPrng(unsigned char *buffer, size_t bytes) {
    return SystemFunction036(buffer, (unsigned)bytes);
}
