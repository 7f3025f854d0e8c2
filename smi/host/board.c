#include "host/board.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define LIVES_OFFSET 512

static pthread_mutex_t boards_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct list boards = {&boards, &boards};

static size_t slots_offset(int size)
{
    return round_up(LIVES_OFFSET + (size_t)size * sizeof(struct board_life), 128);
}

static size_t control_bytes(int size)
{
    return round_up(slots_offset(size) + (size_t)size * sizeof(struct board_slot),
                    (size_t)getpagesize());
}

smi_status board_reserve(int descriptor, uint64_t offset, uint64_t bytes)
{
    DEFER_CANCELLATION;
    struct rlimit limit;
    int result = 0;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) {
        errno = EFBIG; /* the kernel's answer would be SIGXFSZ */
        result = -1;
    }
    /* In pieces, since a signal undoes the whole of a call. */
    for (uint64_t done = 0; done < bytes && result == 0;) {
        uint64_t piece = min_u64(bytes - done, 1 << 20);
        if (fallocate(descriptor, 0, (off_t)(offset + done), (off_t)piece) == 0)
            done += piece;
        else if (errno != EINTR)
            result = -1;
    }
    return result ? fail_errno("cannot reserve %" PRIu64 " bytes of shared memory", bytes) : SMI_OK;
}

smi_status board_create(const char *name, int size, bool launched, struct board **board)
{
    struct board_header header = {.magic = BOARD_MAGIC,
                                  .version = WIRE_VERSION,
                                  .id = random_u64(),
                                  .token = random_u64(),
                                  .size = (uint32_t)size,
                                  .launched = launched};
    snprintf(header.name, sizeof header.name, "%s", name);
    int descriptor = above_stdio(memfd_create("smi", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (descriptor < 0)
        return fail_errno("cannot create shared memory");
    smi_status status = board_reserve(descriptor, 0, control_bytes(size));
    if (!status && (pwrite(descriptor, &header, sizeof header, 0) != sizeof header ||
                    fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0))
        status = fail_errno("cannot set up shared memory");
    if (status) {
        close(descriptor);
        return status;
    }
    return board_open(descriptor, size, board);
}

void board_complain(int descriptor, enum complaint kind, uint32_t value)
{
    uint64_t word = (uint64_t)kind << 32 | value;
    (void)!pwrite(descriptor, &word, sizeof word, offsetof(struct board_header, complaint));
}

static smi_status check_header(int descriptor, off_t file_bytes, int size,
                               struct board_header *header)
{
    if (pread(descriptor, header, sizeof *header, 0) < 16 || header->magic != BOARD_MAGIC)
        return fail(SMI_ERR_CORRUPT, "what answers to this name is not an SMI job");
    if (header->version != WIRE_VERSION) {
        board_complain(descriptor, COMPLAINT_VERSION, WIRE_VERSION);
        return fail(SMI_ERR_MISMATCH, "it uses wire version %u, and this process version %d",
                    header->version, WIRE_VERSION);
    }
    if (size && header->size != (uint32_t)size) {
        board_complain(descriptor, COMPLAINT_SIZE, (uint32_t)size);
        return fail(SMI_ERR_MISMATCH, "it has size %u, and this process was given size %d",
                    header->size, size);
    }
    if (header->size < 1 || header->size > SMI_MAX_HOST_RANKS ||
        (size_t)file_bytes < control_bytes((int)header->size))
        return fail(SMI_ERR_CORRUPT, "its shared header is damaged");
    return SMI_OK;
}

static smi_status map_board(int descriptor, const struct board_header *header, ino_t inode,
                            struct board **result)
{
    int size = (int)header->size;
    size_t bytes = control_bytes(size);
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
        return fail_errno("cannot map shared memory");
    struct board *board = malloc(sizeof *board);
    if (!board) {
        munmap(base, bytes);
        return fail(SMI_ERR_NO_MEMORY, "out of memory");
    }
    madvise(base, bytes, MADV_DONTFORK);
    *board = (struct board){.descriptor = descriptor,
                            .size = size,
                            .id = header->id,
                            .header = (void *)base,
                            .lives = (void *)(base + LIVES_OFFSET),
                            .slots = (void *)(base + slots_offset(size)),
                            .bytes = bytes,
                            .mutex = PTHREAD_MUTEX_INITIALIZER,
                            .inode = inode,
                            .users = 1};
    list_append(&boards, &board->node);
    *result = board;
    return SMI_OK;
}

static struct board *find_open(ino_t inode, uint64_t id)
{
    LIST_EACH (node, &boards) {
        struct board *board = CONTAINER_OF(node, struct board, node);
        if (board->inode == inode && board->id == id)
            return board;
    }
    return NULL;
}

smi_status board_open(int descriptor, int size, struct board **board)
{
    struct stat file;
    struct board_header header = {0};
    struct board *known = NULL;
    smi_status status = fstat(descriptor, &file)
                            ? fail_errno("cannot inspect shared memory")
                            : check_header(descriptor, file.st_size, size, &header);
    if (!status) {
        boards_lock();
        known = find_open(file.st_ino, header.id);
        if (known) {
            known->users++;
            *board = known;
        }
        else {
            status = map_board(descriptor, &header, file.st_ino, board);
        }
        boards_unlock();
    }
    if (status || known)
        close(descriptor);
    return status;
}

void board_close(struct board *board)
{
    boards_lock();
    if (board && --board->users == 0) {
        list_remove(&board->node);
        map_destroy(&board->mappings);
        munmap(board->header, board->bytes);
        close(board->descriptor);
        free(board);
    }
    boards_unlock();
}

void boards_lock(void)
{
    pthread_mutex_lock(&boards_mutex);
}

void boards_unlock(void)
{
    pthread_mutex_unlock(&boards_mutex);
}

void boards_forget(void)
{
    LIST_EACH (node, &boards)
        close(CONTAINER_OF(node, struct board, node)->descriptor);
    list_init(&boards);
}
