#include "dma/attach.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

void identity_init(struct identity *identity)
{
    *identity = (struct identity){(uint64_t)getpid(), (uintptr_t)identity, (uintptr_t)&identity};
    (void)!getrandom(&identity->nonce, sizeof identity->nonce, GRND_NONBLOCK);
}

static int copy(uint64_t pid, uintptr_t here, uint64_t there, size_t bytes, bool write)
{
    for (size_t done = 0; done < bytes;) {
        struct iovec local = {(void *)(here + done), bytes - done};
        struct iovec remote = {(void *)(uintptr_t)(there + done), bytes - done};
        ssize_t moved = write ? process_vm_writev((pid_t)pid, &local, 1, &remote, 1, 0)
                              : process_vm_readv((pid_t)pid, &local, 1, &remote, 1, 0);
        if (moved <= 0)
            return moved ? errno : EFAULT;
        done += (size_t)moved;
    }
    return 0;
}

int attach_read(uint64_t pid, void *to, uint64_t from, size_t bytes)
{
    return copy(pid, (uintptr_t)to, from, bytes, false);
}

int attach_write(uint64_t pid, uint64_t to, const void *from, size_t bytes)
{
    return copy(pid, (uintptr_t)from, to, bytes, true);
}

bool attach_write_once(uint64_t pid, const struct iovec *to, const void *from, size_t bytes)
{
    struct iovec local = {(void *)(uintptr_t)from, bytes};
    return process_vm_writev((pid_t)pid, &local, 1, to, 1, 0) == (ssize_t)bytes;
}

bool attach_is_stopped(uint64_t pid, uint32_t thread)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/task/%u/stat", (int)pid, thread);
    FILE *file = fopen(text, "re");
    const char *after_name = file && fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    if (file)
        fclose(file);
    return after_name && strlen(after_name) > 2 && strchr("TtS", after_name[2]);
}

int attach_probe(struct identity remote)
{
    struct identity seen = {0};
    int error = attach_read(remote.pid, &seen, remote.address, sizeof seen);
    return error ? error : seen.nonce == remote.nonce && seen.pid == remote.pid ? 0 : ESRCH;
}

void attach_outlast(uint64_t pid)
{
    int process = (int)syscall(SYS_pidfd_open, (pid_t)pid, 0);
    if (process < 0)
        return;
    poll(&(struct pollfd){process, POLLIN, 0}, 1, 500);
    close(process);
}
