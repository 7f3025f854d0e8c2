/* Linux cross-memory attach: copying between this process and another. */
#ifndef SMI_DMA_ATTACH_H
#define SMI_DMA_ATTACH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* Shows that a process id means the right process, which it need not across namespaces. */
struct identity {
    uint64_t pid;
    uint64_t address; /* of this structure, in that process */
    uint64_t nonce;
};

void identity_init(struct identity *identity);

/* These give 0 or an errno. Short copies are resumed. */
int attach_probe(struct identity remote);
int attach_read(uint64_t pid, void *to, uint64_t from, size_t bytes);
int attach_write(uint64_t pid, uint64_t to, const void *from, size_t bytes);

/* One system call, which reads `to` as it starts. Returns whether it wrote all the bytes. */
bool attach_write_once(uint64_t pid, const struct iovec *to, const void *from, size_t bytes);
/* By a signal, a debugger or its cgroup, which shows as a sleep. It is then inside no copy. */
bool attach_is_stopped(uint64_t pid, uint32_t thread);

/* Waits, for half a second at most, until a dying process can no longer write here. */
void attach_outlast(uint64_t pid);

#endif
