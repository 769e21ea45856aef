// How the examples fail: with a message and an exit status. The library itself never exits.
#ifndef CHECK_H
#define CHECK_H

#include <pulsatrix.h>

// Ends the program with the library's message unless a call returns PX_OK.
#define CHECK(call) check_status(call)

// Ends the program unless a result is as it should be.
#define EXPECT(condition) ((condition) ? (void)0 : fail("line %d expects %s", __LINE__, #condition))

#define COUNT(array) (sizeof(array) / sizeof *(array))

#ifdef __cplusplus
extern "C" {
#endif

void check_status(px_status status);

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);

#ifdef __cplusplus
}
#endif

#endif
