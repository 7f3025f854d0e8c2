#include "collective/engine.h"

#include "channel/call.h"

#include <stdlib.h>

#define STEPS_PER_TURN 16
#define KEPT_ENGINES 256 /* by a communicator, before idle ones make way */

/* ---- The task ---- */

/* Gives true if the first collective is over. */
static bool step(struct engine *engine, struct pending *first)
{
    struct run *run = engine->run;
    struct group *group = engine->group;
    if (!run->begun) {
        run->outcome.failure = run->outcome.protest = SMI_OK;
        first->order.excused = atomic_load(&engine->driver.excused);
        flow_init(&run->flow, group->lanes, &engine->backing, &first->order, &run->outcome);
        plan_tree(&run->flow.plan, &first->order, group->lanes, &group->hosts, false);
    }
    run->begun = !flow_step(&run->flow, engine->driver.end.arming);
    return !run->begun;
}

static bool work(struct end *end)
{
    struct engine *engine = (struct engine *)end;
    for (int steps = 0; steps < STEPS_PER_TURN && !list_empty(&engine->queue); steps++) {
        struct pending *first = CONTAINER_OF(engine->queue.next, struct pending, node);
        if (step(engine, first)) {
            atomic_store(&engine->finished, stamp_serial(first->order.stamp) + 1);
            list_remove(&first->node);
            list_append(&engine->spares, &first->node);
            atomic_fetch_sub(&engine->queued, 1);
        }
        else if (!engine->run->flow.moved) {
            break;
        }
        end->moved = true;
    }
    if (list_empty(&engine->queue))
        STORE_RELAXED(&end->runs_user_code, false);
    return !list_empty(&engine->queue);
}

static void list_legs(void *subject, end_visitor *visit, void *context)
{
    struct engine *engine = subject;
    if (engine->run && engine->run->begun)
        flow_list_ends(&engine->run->flow, visit, context);
}

static const struct end_ops engine_ops = {.work = work, .list_ends = list_legs};

void engine_hurry(struct engine *engine)
{
    engine->backing.draining = true;
    if (!engine_idle(engine))
        task_begin(&engine->driver.end); /* it may be asleep for want of room */
}

smi_status engine_await(struct engine *engine, size_t most, uint64_t timeout_ns,
                        uint32_t interrupts)
{
    struct end *end = &engine->driver.end;
    struct wait wait;
    smi_status status = SMI_OK;
    if (atomic_load(&engine->queued) < most)
        return SMI_OK;
    wait_begin(&wait, end->hub, FUTEX_EVERYONE, timeout_ns, list_one_end, end);
    wait.interrupts = interrupts;
    while (atomic_load(&engine->queued) >= most && !(status = wait_pause(&wait)))
        if (task_step(end, wait.arming))
            wait_moved(&wait);
    wait_end(&wait);
    return status;
}

bool engine_prepare(struct engine *engine)
{
    if (!engine->run && !(engine->run = calloc(1, sizeof *engine->run)))
        return false;
    end_enter(&engine->driver.end);
    struct pending *fresh = list_empty(&engine->spares) ? malloc(sizeof *fresh) : NULL;
    if (fresh)
        list_append(&engine->spares, &fresh->node);
    bool prepared = !list_empty(&engine->spares);
    end_leave(&engine->driver.end);
    return prepared;
}

void engine_start(struct engine *engine, const struct order *order)
{
    struct end *end = &engine->driver.end;
    end_enter(end);
    struct pending *pending = CONTAINER_OF(engine->spares.next, struct pending, node);
    pending->order = *order;
    list_remove(&pending->node);
    list_append(&engine->queue, &pending->node);
    atomic_fetch_add(&engine->queued, 1);
    if (order->combiner.function)
        STORE_RELEASE(&end->runs_user_code, true);
    task_begin(end);
    end_leave(end);
    task_attend(end);
}

/* ---- Making and recycling ---- */

static struct engine *take_spare(struct group *group)
{
    struct list *spares = &group->all->spare_engines;
    if (!list_empty(spares))
        return engine_of(spares->next);
    struct engine *engine = aligned_alloc(_Alignof(struct engine), sizeof *engine);
    if (!engine)
        return NULL;
    struct hub *hub = &group->lanes->world->hub;
    *engine = (struct engine){.driver.end = {.hub = hub,
                                             .ops = &engine_ops,
                                             .lane = SMI_LANE_COLLECTIVE,
                                             .peer = SMI_ANY_SOURCE,
                                             .task.poller = &hub->background},
                              .backing.driver = &engine->driver,
                              .older = LOAD_RELAXED(&group->all->newest_engine)};
    list_init(&engine->queue);
    list_init(&engine->spares);
    list_init(&engine->backing.members);
    poller_init(&engine->backing.poller, &engine->driver.end);
    list_append(spares, &engine->node);
    STORE_RELEASE(&group->all->newest_engine, engine);
    return engine;
}

bool engine_is_vacant(struct engine *engine)
{
    return !atomic_load(&engine->driver.open_ends) && engine_idle(engine);
}

static struct ledger_entry entry_of(const struct group *group, int port)
{
    return (struct ledger_entry){group->lanes->context, SMI_ANY_SOURCE, port};
}

/* Takes the engine that has waited longest for its turn here. */
static void evict_or_pass(struct group *group)
{
    struct engine *engine = engine_of(group->engine_list.next);
    bool goes = engine_is_vacant(engine) &&
                ledger_put(&group->lanes->world->table.ledger,
                           entry_of(group, engine->backing.port), engine->serial);
    if (goes)
        map_remove(&group->engines, &engine->by_port);
    list_remove(&engine->node);
    list_append(goes ? &group->all->spare_engines : &group->engine_list, &engine->node);
}

struct engine *engine_find(struct group *group, int port)
{
    struct map_node *known = map_find(&group->engines, (uint64_t)port);
    return known ? CONTAINER_OF(known, struct engine, by_port) : NULL;
}

uint64_t engine_finished(struct group *group, int port)
{
    struct engine *engine = engine_find(group, port);
    if (engine && !engine_is_vacant(engine))
        return atomic_load(&engine->finished);
    if (group->freed)
        return UINT64_MAX;
    return engine ? engine->serial
                  : ledger_get(&group->lanes->world->table.ledger, entry_of(group, port));
}

static struct engine *find_or_create(struct group *group, int port)
{
    struct engine *known = engine_find(group, port);
    if (known)
        return known;
    /* Two for each new one, so that those that are passed over do not make the number creep up. */
    for (int turn = 0; turn < 2 && group->engines.count >= KEPT_ENGINES; turn++)
        evict_or_pass(group);
    struct engine *engine = take_spare(group);
    if (!engine)
        return NULL;
    engine->by_port.key = (uint64_t)port;
    if (!map_insert(&group->engines, &engine->by_port))
        return NULL;
    list_remove(&engine->node);
    list_append(&group->engine_list, &engine->node);
    engine->group = group;
    engine->serial = ledger_get(&group->lanes->world->table.ledger, entry_of(group, port));
    engine->driver.end.port = engine->backing.port = port;
    engine->driver.failed_stamp = 0;
    engine->driver.comm = group->lanes;
    atomic_store(&engine->driver.excused, engine->serial);
    atomic_store(&engine->finished, engine->serial);
    return engine;
}

smi_status engine_occupy(struct group *group, int port, struct engine **result)
{
    struct hub *hub = &group->lanes->world->hub;
    pthread_mutex_lock(&hub->mutex);
    struct engine *engine = find_or_create(group, port);
    /* [vacated] Pairs with the subtraction in release_end(). The mutex keeps an eviction out. */
    bool taken = engine && atomic_compare_exchange_strong(&engine->driver.open_ends, &(unsigned){0},
                                                          DRIVER_OPENING);
    pthread_mutex_unlock(&hub->mutex);
    *result = engine;
    if (!engine)
        return fail(SMI_ERR_NO_MEMORY, "collective port %d: out of memory", port);
    if (!taken)
        return fail(SMI_ERR_BUSY, "collective port %d: an end of the last one is still open", port);
    return SMI_OK;
}

bool engines_idle(struct group *group)
{
    LIST_EACH (node, &group->engine_list) {
        if (!engine_is_vacant(engine_of(node))) {
            /* The list now begins here, so the next call does not pass the same ones again. */
            list_remove(&group->engine_list);
            list_append(node, &group->engine_list);
            return false;
        }
    }
    return true;
}

void engines_retire(struct group *group)
{
    LIST_EACH (node, &group->engine_list) {
        list_remove(node);
        list_append(&group->all->spare_engines, node);
    }
    map_destroy(&group->engines);
}

void engines_destroy(struct list *spares)
{
    LIST_EACH (node, spares) {
        struct engine *engine = engine_of(node);
        LIST_EACH (waiting, &engine->queue)
            free(CONTAINER_OF(waiting, struct pending, node));
        LIST_EACH (spare, &engine->spares)
            free(CONTAINER_OF(spare, struct pending, node));
        if (engine->run)
            free(engine->run->flow.space);
        free(engine->run);
        free(engine->driver.why);
        free(engine);
    }
}
