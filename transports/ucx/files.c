#include "ucx/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

unsigned stdio_plug(void)
{
    unsigned plugs = 0;
    for (int descriptor = 0; descriptor <= STDERR_FILENO; descriptor++) {
        int plug = fcntl(descriptor, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (plug > STDERR_FILENO)
            close(plug);
        else if (plug >= 0)
            plugs |= 1U << plug;
    }
    return plugs;
}

int stdio_unplug(unsigned plugs, int descriptor)
{
    int error = errno;
    if (descriptor >= 0 && descriptor <= STDERR_FILENO) { /* another thread has just closed it */
        int low = descriptor;
        descriptor = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        error = errno;
        close(low);
    }
    for (int plug = 0; plug <= STDERR_FILENO; plug++)
        if (plugs >> plug & 1 && fcntl(plug, F_GETFL) & O_PATH) /* the program may replace it */
            close(plug);
    errno = error;
    return descriptor;
}

/* ---- These are made only while a worker opens, which plugs stdio. ---- */

static int hook_epoll_create(int size)
{
    (void)size;
    return epoll_create1(EPOLL_CLOEXEC);
}

static int hook_eventfd(unsigned count, int flags)
{
    return eventfd(count, flags | EFD_CLOEXEC);
}

static int hook_timerfd_create(int clock, int flags)
{
    return timerfd_create(clock, flags | TFD_CLOEXEC);
}

static int hook_pipe(int ends[2])
{
    return pipe2(ends, O_CLOEXEC);
}

/* ---- Files ---- */

/* /proc/net and /proc/self/ns are the main thread's, and are empty once that has exited. */
static const char *for_this_thread(const char *path, char buffer[PATH_MAX])
{
    if (!strncmp(path, "/proc/net/", strlen("/proc/net/")))
        snprintf(buffer, PATH_MAX, "/proc/thread-self/%s", path + strlen("/proc/"));
    else if (!strncmp(path, "/proc/self/ns/", strlen("/proc/self/ns/")))
        snprintf(buffer, PATH_MAX, "/proc/thread-self/%s", path + strlen("/proc/self/"));
    else
        return path;
    return access(buffer, F_OK) == 0 ? buffer : path;
}

static int hook_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode =
        flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    unsigned plugs = stdio_plug();
    return stdio_unplug(plugs, open(path, flags | O_CLOEXEC, mode));
}

/* UCX reads the routes whenever it queries a TCP interface, and aborts if it cannot. Only the
 * answer from the worker's start is used, so in a shortage an empty table serves. */
static FILE *hook_fopen(const char *path, const char *mode)
{
    static char no_routes[] = "\n";
    char buffer[PATH_MAX], cloexec_mode[16];
    snprintf(cloexec_mode, sizeof cloexec_mode, "%se", mode);
    unsigned plugs = stdio_plug();
    FILE *file = fopen(for_this_thread(path, buffer), cloexec_mode);
    stdio_unplug(plugs, -1);
    return file || strcmp(path, "/proc/net/route") != 0 ? file : fmemopen(no_routes, 1, "r");
}

static int hook_stat(const char *path, struct stat *result)
{
    char buffer[PATH_MAX];
    return stat(for_this_thread(path, buffer), result);
}

/* What `stat` compiles to before glibc 2.33. */
static int hook_xstat(int version, const char *path, struct stat *result)
{
    (void)version;
    return hook_stat(path, result);
}

static ssize_t hook_readlink(const char *path, char *target, size_t size)
{
    char buffer[PATH_MAX];
    return readlink(for_this_thread(path, buffer), target, size);
}

const struct hook file_hooks[] = {HOOK("epoll_create", hook_epoll_create),
                                  HOOK("eventfd", hook_eventfd),
                                  HOOK("timerfd_create", hook_timerfd_create),
                                  HOOK("pipe", hook_pipe),
                                  HOOK("open", hook_open),
                                  HOOK("fopen", hook_fopen),
                                  HOOK("stat", hook_stat),
                                  HOOK("__xstat", hook_xstat),
                                  HOOK("readlink", hook_readlink),
                                  {0}};
