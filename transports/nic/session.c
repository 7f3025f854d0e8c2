/* Giving a device its host memory, starting it and stopping it. Only this reads its registers. */
#include "nic/driver.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/random.h>

#define NAP_NS 200000
#define STARTING_NAPS 50000
#define FLUSHING_NAPS 2500

#define MIN_WINDOW_CELLS ((size_t)4 * SMI_NIC_MAX_PACKET_CELLS)
#define MAX_WINDOW_CELLS 8192
#define USUAL_RING_CELLS 65536
#define LOOSE_CELLS 16 /* for each node's credits and answers */

/* Gives false if the device has gone. */
static bool nap(const struct nic *nic)
{
    return ppoll(&(struct pollfd){nic->bus.interrupt, POLLRDHUP, 0}, 1,
                 &(struct timespec){.tv_nsec = NAP_NS}, NULL) != 1;
}

static bool switch_to(struct nic *nic, uint64_t session)
{
    store_fence();
    control_of(nic->bus.bar.base)->session = session;
    device_fence();
    for (int naps = 0; identity_of(nic->bus.bar.base)->running != session; naps++)
        if (naps == STARTING_NAPS || !nap(nic))
            return false;
    device_fence();
    return true;
}

/* The same on every node of a fabric. */
static size_t window_for(size_t nodes)
{
    size_t cells = USUAL_RING_CELLS / nodes;
    return cells < MIN_WINDOW_CELLS   ? MIN_WINDOW_CELLS
           : cells > MAX_WINDOW_CELLS ? MAX_WINDOW_CELLS
                                      : cells;
}

static smi_status share_memory(struct nic *nic, size_t pool_bytes, uint64_t *pages)
{
    struct bus *bus = &nic->bus;
    size_t bounce_bytes = (size_t)DESCRIPTORS * SMI_NIC_MAX_BODY_BYTES;
    nic->ring_cells = nic->address.nodes * (nic->full_window + LOOSE_CELLS);
    size_t bounces = SMI_NIC_RING + (nic->ring_cells + SMI_NIC_SPILL_CELLS) * SMI_NIC_CELL_BYTES;
    size_t pool = bounces + bus->identity.queues * bounce_bytes;
    smi_status status = bus->ops->share(
        bus, (pool + pool_bytes + SMI_NIC_PAGE_BYTES - 1) / SMI_NIC_PAGE_BYTES, pages);
    if (status)
        return status;
    nic->status = (volatile void *)(bus->memory.base + SMI_NIC_STATUS);
    nic->ring = bus->memory.base + SMI_NIC_RING;
    nic->pool = bus->memory.base + pool;
    nic->pool_chunks = pool_bytes / POOL_CHUNK_BYTES;
    nic->cell_mask = bus->identity.queue_cells - 1;
    nic->queue_mask = (unsigned)bus->identity.queues - 1;
    for (unsigned queue = 0; queue <= nic->queue_mask; queue++)
        nic->queues[queue] = (struct queue){
            .cells = bus->bar.base + smi_nic_queue_offset(queue, bus->identity.queue_cells),
            .limit = bus->identity.queue_cells,
            .bounce = bus->memory.base + bounces + queue * bounce_bytes};
    for (unsigned queue = 0; queue <= nic->queue_mask; queue++)
        nic->by_flow[queue] = &nic->queues[queue];
    memset(bus->memory.base, 0, SMI_NIC_RING + SMI_NIC_CELL_BYTES);
    return SMI_OK;
}

static smi_status make_lines(struct nic *nic)
{
    nic->lines = calloc(nic->address.nodes, sizeof *nic->lines);
    if (!nic->lines)
        return nic->bus.host->fail(SMI_ERR_NO_MEMORY, "out of memory");
    for (uint32_t node = 0; node < nic->address.nodes; node++)
        nic->lines[node] = (struct smi_line){
            .nic = nic, .to = (uint64_t)node << SMI_NIC_DEST, .window = nic->full_window};
    return SMI_OK;
}

static smi_status unresponsive(const struct bus *bus, const char *step)
{
    return bus->host->fail(SMI_ERR_TIMEOUT, "%s does not %s", bus->name.text, step);
}

smi_status session_start(struct nic *nic, size_t pool_bytes)
{
    struct bus *bus = &nic->bus;
    volatile struct smi_nic_control *control = control_of(bus->bar.base);
    uint64_t pages[SMI_NIC_MAX_PAGES];
    uint64_t session = 0;
    nic->full_window = window_for(nic->address.nodes);
    /* A driver that was killed may have left it running, in the very memory that is used now. */
    if (!switch_to(nic, 0))
        return unresponsive(bus, "stop");
    smi_status status = share_memory(nic, pool_bytes, pages);
    if (status || (status = make_lines(nic)))
        return status;
    control->consumed = control->wake = 0;
    control->ring_cells = nic->ring_cells;
    control->page_count = bus->memory.bytes / SMI_NIC_PAGE_BYTES;
    for (size_t page = 0; page < bus->memory.bytes / SMI_NIC_PAGE_BYTES; page++)
        control->pages[page] = pages[page];
    (void)!getrandom(&session, sizeof session, 0);
    nic->address.session = session | 1;
    return switch_to(nic, nic->address.session) ? SMI_OK : unresponsive(bus, "start");
}

static bool has_sent_all(struct nic *nic)
{
    for (unsigned queue = 0; queue <= nic->queue_mask; queue++)
        if (nic->status->credits[queue] != nic->queues[queue].written &&
            !nic->queues[queue].leased_for)
            return false;
    for (uint32_t node = 0; node < nic->address.nodes; node++)
        if (nic->lines[node].first)
            return false;
    return !nic->first_due;
}

void session_stop(struct nic *nic)
{
    for (int naps = 0; nic->events && !nic->failure && !has_sent_all(nic) && naps < FLUSHING_NAPS;
         naps++) {
        receive_progress(nic);
        send_progress(nic);
        if (!nap(nic))
            break;
    }
    if (nic->failure)
        control_of(nic->bus.bar.base)->session = 0;
    else if (nic->address.session)
        switch_to(nic, 0);
    for (uint32_t node = 0; nic->lines && node < nic->address.nodes; node++)
        for (struct message *next, *message = nic->lines[node].first; message; message = next) {
            next = message->next;
            nic->bus.host->reserve_free(message);
        }
    free(nic->lines);
}

void *pool_allocate(void *state, size_t bytes)
{
    struct nic *nic = state;
    size_t wanted = (bytes + POOL_CHUNK_BYTES - 1) / POOL_CHUNK_BYTES;
    for (size_t start = 0, end = 0; bytes >= POOL_CHUNK_BYTES && end < nic->pool_chunks;) {
        if (nic->pool_runs[end]) {
            start = end += nic->pool_runs[end];
        }
        else if (++end - start == wanted) {
            nic->pool_runs[start] = (uint16_t)wanted;
            return nic->pool + start * POOL_CHUNK_BYTES;
        }
    }
    return NULL;
}

void pool_free(void *state, void *memory)
{
    struct nic *nic = state;
    nic->pool_runs[(size_t)((unsigned char *)memory - nic->pool) / POOL_CHUNK_BYTES] = 0;
}
