/* Preloaded into an edge. Files in $SHIM_DIR then decide what its clock says and how its disk behaves. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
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

static void wait_for(const char *name) {
    long long milliseconds = setting(name);
    struct timespec time = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    if (milliseconds) nanosleep(&time, NULL);
}

/* Counts writes and syncs from when "power-left" is set, and dies before the one of that number. */
static void use_power(void) {
    static long long used;
    long long left = setting("power-left");
    if (left && __atomic_add_fetch(&used, 1, __ATOMIC_SEQ_CST) >= left) kill(getpid(), SIGKILL);
}

/* Keeps what a file holds now as $SHIM_DIR/synced/INODE, if that directory exists. */
static void keep_synced(int file) {
    char next[4096], to[4096];
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return;
    snprintf(next, sizeof next, "%s/synced/next-%d", getenv("SHIM_DIR"), file);
    snprintf(to, sizeof to, "%s/synced/%llu", getenv("SHIM_DIR"), (unsigned long long)status.st_ino);
    int copy = open(next, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    if (copy < 0) return;
    /* From the descriptor itself: closing another one would drop SQLite's locks. */
    off_t offset = 0;
    while (sendfile(copy, file, &offset, 1 << 30) > 0) {}
    close(copy);
    rename(next, to);
}

int fsync(int file) {
    use_power();
    wait_for("sync-delay");
    int result = syscall(SYS_fsync, file);
    if (result == 0) keep_synced(file);
    return result;
}

int fdatasync(int file) {
    return fsync(file);
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t offset) {
    wait_for("read-delay");
    return syscall(SYS_pread64, file, bytes, count, offset);
}

/* Whether a write would make its file longer. */
static int grows(int file, off64_t end) {
    struct stat status;
    return fstat(file, &status) || end > status.st_size;
}

/* SQLite writes with this, and the log does not. */
ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    use_power();
    if (setting("disk-full") || (setting("no-growth") && grows(file, offset + count))) {
        errno = ENOSPC;
        return -1;
    }
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
