#include "collective/drain.h"

#include "channel/call.h"
#include "collective/engine.h"
#include "collective/job.h"

static smi_status close_end(struct engine *engine, bool sending)
{
    struct stream *stream = engine->users_ends[sending];
    if (!stream || !(atomic_load(&engine->driver.open_ends) & DRIVER_END(sending)))
        return SMI_OK;
    if (!sending) {
        recv_refuse((smi_rx *)stream, CAUSE_CLOSED);
        return SMI_OK;
    }
    bool unsent = smi_try_wait_send((smi_tx *)stream, NULL) == SMI_AGAIN;
    smi_abort_send((smi_tx *)stream);
    return unsent ? fail(SMI_ERR_CLOSED,
                         "collective port %d: finalized before there was room for a posted buffer",
                         engine->backing.port)
                  : SMI_OK;
}

static smi_status hurry(struct engine *engine)
{
    end_enter(&engine->driver.end);
    engine_hurry(engine);
    end_leave(&engine->driver.end);
    smi_status status = close_end(engine, true);
    close_end(engine, false);
    return status;
}

smi_status groups_drain(struct groups *groups, uint32_t interrupts)
{
    smi_status status = SMI_OK;
    LIST_EACH (node, &groups->list)
        job_give_up(CONTAINER_OF(node, struct group, node));
    /* All hurry before any is waited for, since other ranks may wait in another order. */
    for (struct engine *engine = groups->newest_engine; engine; engine = engine->older) {
        smi_status result = hurry(engine);
        status = result ? result : status;
    }
    for (struct engine *engine = groups->newest_engine; engine; engine = engine->older)
        if (engine_await(engine, 1, SMI_FOREVER, interrupts))
            return fail(SMI_ERR_INTERRUPTED,
                        "collective port %d: interrupted while passing items on",
                        engine->backing.port);
    return status;
}

static void note_own_items(struct end *end, void *lacks_them)
{
    *(bool *)lacks_them |=
        !end->sending && end->peer == end->hub->world->rank && !recv_ready((smi_rx *)end, false);
}

int groups_hurry_for_exit(struct groups *groups)
{
    int port = -1;
    for (struct engine *engine = atomic_load(&groups->newest_engine); engine;
         engine = engine->older) {
        struct end *end = &engine->driver.end;
        bool done = engine_idle(engine);
        if (!done && lock_try(&end->lock)) {
            if (!engine_idle(engine) && !engine->backing.draining)
                engine_hurry(engine);
            if (!engine_idle(engine))
                end->ops->list_ends(engine, note_own_items, &done);
            lock_release(&end->lock);
        }
        port = done ? port : engine->backing.port;
    }
    return port;
}

smi_status groups_check(struct groups *groups)
{
    for (struct engine *engine = groups->newest_engine; engine; engine = engine->older)
        if (engine->driver.unreported)
            return fail(SMI_ERR_NO_MEMORY, "items were not passed on: %s",
                        engine->driver.why ? engine->driver.why : "out of memory");
    smi_status status = SMI_OK;
    LIST_EACH (node, &groups->list)
        status = status ? status : group_check_unread(CONTAINER_OF(node, struct group, node));
    return status;
}
