#include "progress/interrupt.h"

#include "base/error.h"
#include "host/bell.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>

/* Never freed, since a signal handler may be walking them. */
struct bell_entry {
    _Atomic(struct hub *) hub;
    struct bell_entry *next;
};

_Atomic uint32_t interrupts_answered;
static _Atomic uint32_t interrupts_raised;
static _Atomic(struct bell_entry *) bells;
static _Atomic unsigned ringers;

/* Rings the bell of that world and marks it, or with NULL rings every bell. Gives if there was one.
 */
static bool ring(const smi_comm *world)
{
    int saved_errno = errno;
    bool found = false;
    atomic_fetch_add(&ringers, 1);
    for (struct bell_entry *entry = atomic_load(&bells); entry; entry = entry->next) {
        struct hub *hub = atomic_load(&entry->hub);
        if (!hub || (world && hub->world != world))
            continue;
        if (world)
            atomic_store(&hub->interrupted, true);
        bell_wake_sleepers(hub->slot, FUTEX_EVERYONE);
        found = true;
    }
    atomic_fetch_sub(&ringers, 1);
    errno = saved_errno;
    return found;
}

void smi_interrupt(void)
{
    atomic_fetch_add(&interrupts_raised, 1);
    ring(NULL);
}

smi_status smi_interrupt_world(smi_comm *world)
{
    return world && ring(world) ? SMI_OK : SMI_ERR_INVALID;
}

uint32_t interrupt_latest(void)
{
    return atomic_load(&interrupts_raised);
}

bool interrupt_take(uint32_t baseline)
{
    uint32_t raised = atomic_load(&interrupts_raised);
    if (raised == baseline)
        return false;
    atomic_compare_exchange_strong(&interrupts_answered, &baseline, raised);
    return true;
}

smi_status interrupt_add_bell(struct hub *hub)
{
    struct bell_entry *entry = atomic_load(&bells);
    for (; entry; entry = entry->next)
        if (atomic_compare_exchange_strong(&entry->hub, &(struct hub *){NULL}, hub))
            return SMI_OK;
    entry = malloc(sizeof *entry);
    if (!entry)
        return fail(SMI_ERR_NO_MEMORY, "out of memory");
    *entry = (struct bell_entry){hub, atomic_load(&bells)};
    while (!atomic_compare_exchange_weak(&bells, &entry->next, entry)) {
    }
    return SMI_OK;
}

void interrupt_remove_bell(struct hub *hub)
{
    for (struct bell_entry *entry = atomic_load(&bells); entry; entry = entry->next)
        atomic_compare_exchange_strong(&entry->hub, &(struct hub *){hub}, NULL);
    while (atomic_load(&ringers)) /* the hub is about to go */
        sched_yield();
}

void interrupt_after_fork_in_child(void)
{
    for (struct bell_entry *entry = atomic_load(&bells); entry; entry = entry->next)
        atomic_store(&entry->hub, NULL);
    atomic_store(&ringers, 0);
}
