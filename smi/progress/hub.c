#include "progress/hub.h"

#include "base/error.h"
#include "host/bell.h"
#include "host/life.h"
#include "progress/task.h"

#include <stdlib.h>

/* Polling a few idle members costs less than having their senders ring. */
#define ALWAYS_HOT 8
#define IDLE_POLLS 64
/* For one that is woken and shows nothing: ends share tickets, so the ring may have been another's.
 */
#define WOKEN_POLLS 1

smi_status hub_init(struct hub *hub)
{
    pthread_mutex_init(&hub->mutex, NULL);
    poller_init(&hub->background, NULL);
    list_init(&hub->stalls);
    hub->socket = -1;
    hub->by_ticket = calloc(TICKETS, sizeof(struct end *));
    return hub->by_ticket ? SMI_OK : fail(SMI_ERR_NO_MEMORY, "out of memory");
}

void hub_destroy(struct hub *hub)
{
    free(hub->by_ticket);
    free(hub->locals);
    free(hub->workers);
    pthread_mutex_destroy(&hub->mutex);
}

static int compare_ranks(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

int hub_place(const struct hub *hub, int rank)
{
    if (!hub->locals)
        return rank;
    const int *found =
        bsearch(&rank, hub->locals, (size_t)hub->local_count, sizeof rank, compare_ranks);
    return found ? (int)(found - hub->locals) : -1;
}

void hub_enrol(struct hub *hub, struct end *end)
{
    end->hub = hub;
    end->task.poller = &hub->background;
    end->ticket = 1 + hub->tickets_given++ % (TICKETS - 1);
    end->same_ticket = hub->by_ticket[end->ticket];
    hub->by_ticket[end->ticket] = end;
}

void hub_wake(struct end *end)
{
    for (; end; end = end->user.poller ? end->user.poller->parent : NULL) {
        if (end_shared(end) & SHARED_TASK)
            task_wake(end);
        if (end->user.poller)
            member_wake(&end->user);
    }
}

static void wake_ticket(void *context, uint32_t ticket)
{
    struct hub *hub = context;
    for (struct end *end = hub->by_ticket[ticket]; end; end = end->same_ticket)
        hub_wake(end);
}

static void wake_bereaved(struct hub *hub)
{
    for (uint32_t ticket = 1; ticket < TICKETS && ticket <= hub->tickets_given; ticket++)
        for (struct end *end = hub->by_ticket[ticket]; end; end = end->same_ticket)
            if (!end->peer_life || life_ended(end->peer_life))
                hub_wake(end);
}

void hub_dispatch(struct hub *hub)
{
    pthread_mutex_lock(&hub->mutex);
    uint32_t gone = hub_gone(hub);
    bell_take(hub->slot, wake_ticket, hub);
    hub->collect_mail(hub);
    if (gone != LOAD_RELAXED(&hub->gone_seen)) {
        STORE_RELAXED(&hub->gone_seen, gone);
        wake_bereaved(hub);
    }
    pthread_mutex_unlock(&hub->mutex);
}

void poller_init(struct poller *poller, struct end *parent)
{
    *poller = (struct poller){.parent = parent, .descriptor = -1};
    list_init(&poller->hot);
}

void poller_signal(struct poller *poller)
{
    if (poller->descriptor >= 0 && !atomic_exchange(&poller->signalled, true))
        event_signal(poller->descriptor);
}

void member_wake(struct member *member)
{
    struct poller *poller = member->poller;
    /* [cooled] Pairs with the exchange in poller_next(): either that probe sees the reason for this
     * wake-up, or this sees the member cold. */
    if (atomic_exchange(&member->hot, true))
        return;
    member->next_woken = LOAD_RELAXED(&poller->woken);
    while (!atomic_compare_exchange_weak(&poller->woken, &member->next_woken, member)) {
    }
    poller_signal(poller);
}

/* The woken go behind the hot, earliest first. */
static void absorb_woken(struct poller *poller)
{
    if (!atomic_load(&poller->woken))
        return;
    struct list *successor = &poller->hot;
    for (struct member *member = atomic_exchange(&poller->woken, NULL); member;
         member = member->next_woken) {
        list_append(successor, &member->node);
        successor = &member->node;
        poller->hot_count++;
    }
}

void poller_add(struct poller *poller, struct member *member)
{
    member->poller = poller;
    member_wake(member);
}

void poller_remove(struct member *member)
{
    absorb_woken(member->poller);
    member->poller->hot_count -= list_remove(&member->node);
    member->poller = NULL;
    STORE_RELAXED(&member->hot, false);
}

void poller_prefer(struct member *member)
{
    absorb_woken(member->poller);
    if (list_remove(&member->node))
        list_append(member->poller->hot.next, &member->node);
}

struct member *poller_next(struct hub *hub, struct poller *poller, bool arm, member_probe *probe)
{
    /* Before sleeping, the mutex also waits out a thread that has taken rings but not yet acted. */
    if (arm || hub_has_news(hub))
        hub_dispatch(hub);
    absorb_woken(poller);
    for (size_t turns = poller->hot_count; turns; turns--) {
        struct member *member = CONTAINER_OF(poller->hot.next, struct member, node);
        bool cool = arm || (++member->idle_polls > IDLE_POLLS && poller->hot_count > ALWAYS_HOT);
        list_remove(&member->node);
        if (cool) {
            poller->hot_count--;
            member->idle_polls = IDLE_POLLS - WOKEN_POLLS;
            (void)atomic_exchange(&member->hot, false); /* [cooled] */
        }
        else {
            list_append(&poller->hot, &member->node);
        }
        if (probe(member, cool)) {
            member->idle_polls = 0;
            if (cool)
                member_wake(member);
            return member;
        }
    }
    return NULL;
}
