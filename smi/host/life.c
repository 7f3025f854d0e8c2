#include "host/life.h"

#include "host/bell.h"
#include "host/socket.h"

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* In `owner`: the kernel will not mark this life. Nobody waits on the futex, so the bit is free. */
#define UNMARKED FUTEX_WAITERS

static struct robust_list_head robust_head;
static bool kernel_marks;
static struct list holds; /* in the kernel's order; its own pointers are never read back */
static uint32_t owner_thread;

const char *life_fate(const struct board *board, int rank)
{
    return LOAD_RELAXED(&board->lives[rank].state) == RANK_LEFT ? "has left" : "has died";
}

void life_note_loss(struct board_slot *slot, int peer)
{
    atomic_compare_exchange_strong(&slot->lost_peer, &(uint32_t){0}, (uint32_t)peer + 1);
    atomic_store(&slot->last_lost_peer, (uint32_t)peer + 1);
}

int life_last_loss(const struct board *board, int rank)
{
    uint32_t peer = atomic_load(&board->slots[rank].last_lost_peer) - 1;
    return peer < SMI_MAX_RANKS ? (int)peer : -1;
}

void life_depend(const struct board *board, int rank, int peer)
{
    atomic_fetch_or(&board->slots[peer].dependents[rank / 64], UINT64_C(1) << rank % 64);
}

int life_neighbour(const struct board *board, int rank, int step)
{
    for (int distance = 1; distance < board->size; distance++) {
        int other = (rank + board->size + step * distance) % board->size;
        if (atomic_load(&board->lives[other].state) <= RANK_PRESENT)
            return other;
    }
    return -1;
}

void life_declare(const struct board *board, int socket, int rank, enum rank_state state)
{
    uint32_t before = atomic_load(&board->lives[rank].state);
    do {
        if (before > RANK_PRESENT)
            return;
    } while (!atomic_compare_exchange_weak(&board->lives[rank].state, &before, state));
    /* The last rank may be waiting on any source, and so on all the others. */
    bool one_remains = atomic_fetch_add(&board->header->gone, 1) + 2 >= (uint32_t)board->size;
    if (atomic_load(&board->header->verdict) == VERDICT_PENDING)
        futex_wake(&board->header->verdict, FUTEX_EVERYONE);
    for (int other = 0; other < board->size; other++) {
        uint64_t dependents = atomic_load(&board->slots[rank].dependents[other / 64]);
        if ((one_remains || dependents >> other % 64 & 1) &&
            atomic_load(&board->lives[other].state) == RANK_PRESENT)
            bell_ring(board, socket, other, TICKET_NEWS);
    }
    int watcher = life_neighbour(board, rank, -1);
    if (watcher >= 0 && !one_remains)
        bell_kick_service(board, socket, watcher);
}

void life_sweep(const struct board *board, int socket)
{
    for (int rank = 0; rank < board->size; rank++) {
        struct board_life *life = &board->lives[rank];
        uint32_t owner = LOAD_ACQUIRE(&life->owner);
        if (owner & FUTEX_OWNER_DIED || (owner & UNMARKED && !life_ended(life) &&
                                         socket_is_unbound(address_of_bell(board->id, rank))))
            life_declare(board, socket, rank, RANK_LOST);
    }
}

uint64_t pid_namespace(void)
{
    struct stat file;
    return stat("/proc/thread-self/ns/pid", &file) == 0 ? file.st_ino : 0;
}

int open_pidfd(pid_t pid)
{
    return above_stdio((int)syscall(SYS_pidfd_open, pid, 0)); /* always close-on-exec */
}

void life_bind_thread(void)
{
    list_init(&holds);
    owner_thread = (uint32_t)gettid();
    robust_head =
        (struct robust_list_head){.list = {&robust_head.list},
                                  .futex_offset = (long)offsetof(struct board_life, owner) -
                                                  (long)offsetof(struct board_life, robust_next)};
    kernel_marks = syscall(SYS_set_robust_list, &robust_head, sizeof robust_head) == 0;
}

/* The kernel's list entry for a node: one pointer to the next entry. */
static void *entry_of(struct list *node)
{
    return node == &holds ? (void *)&robust_head.list
                          : (void *)&CONTAINER_OF(node, struct life_hold, node)->life->robust_next;
}

static void point(struct list *from, struct list *to)
{
    __atomic_store_n((void **)entry_of(from), entry_of(to), __ATOMIC_RELEASE);
}

bool life_hold(struct life_hold *hold, struct board_life *life)
{
    /* The kernel looks at a pending entry too, so there is no moment at which a death is missed. */
    robust_head.list_op_pending = (struct robust_list *)&life->robust_next;
    bool held = atomic_compare_exchange_strong(&life->owner, &(uint32_t){0}, owner_thread);
    if (held) {
        hold->life = life;
        list_append(&holds, &hold->node);
        point(&hold->node, &holds);
        point(hold->node.previous, &hold->node);
    }
    __atomic_store_n(&robust_head.list_op_pending, NULL, __ATOMIC_RELEASE);
    return held;
}

void life_note_bell(struct life_hold *hold)
{
    if (!kernel_marks)
        atomic_fetch_or(&hold->life->owner, UNMARKED);
}

void life_release(struct life_hold *hold)
{
    if (!hold->node.next)
        return;
    point(hold->node.previous, hold->node.next);
    list_remove(&hold->node);
}
