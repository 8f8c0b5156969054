/* Preloaded into an edge. Files in $SHIM_DIR then decide what its clock says and whether its disk is full. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The number in a file, or 0. */
static long long setting(const char *name) {
    char path[4096], text[32] = {0};
    int saved = errno;
    snprintf(path, sizeof path, "%s/%s", getenv("SHIM_DIR"), name);
    int file = open(path, O_RDONLY);
    if (file >= 0) {
        if (read(file, text, sizeof text - 1) < 0) text[0] = 0;
        close(file);
    }
    errno = saved;
    return atoll(text);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (result == 0 && clock == CLOCK_REALTIME) now->tv_sec += setting("clock-offset");
    return result;
}

/* SQLite writes with this, and the log does not. */
ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    if (setting("disk-full")) {
        errno = ENOSPC;
        return -1;
    }
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
