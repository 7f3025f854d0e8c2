/* A NIC with no kernel driver. Its aperture is write-combining, and it has no interrupt.
 *
 * It is given physical addresses, and nothing stops it when this process is killed. So host memory
 * is a file of huge pages, which are never swapped, and which outlives the process on purpose. */
#include "nic/bus.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#define FRAME_BITS 55 /* in an entry of /proc/self/pagemap */

static smi_status open_resource(struct bus *bus, bool claim)
{
    smi_status status = pci_open_bar(bus->host, bus->name.text, SMI_NIC_BAR, &bus->device);
    if (status)
        return status;
    if (claim && flock(bus->device, LOCK_EX | LOCK_NB) != 0)
        return bus->host->fail(SMI_ERR_BUSY, "%s is in use", bus->name.text);
    return mapping_open(bus->host, bus->name.text, bus->device, 0, 0, &bus->bar);
}

static smi_status find_pages(struct bus *bus, size_t page_count, uint64_t *pages)
{
    uint64_t small_page = (uint64_t)sysconf(_SC_PAGESIZE);
    int map = open("/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC);
    bool found = map >= 0;
    for (size_t page = 0; found && page < page_count; page++) {
        volatile unsigned char *start = bus->memory.base + page * SMI_NIC_PAGE_BYTES;
        uint64_t entry = 0;
        (void)*start;
        found = pread(map, &entry, sizeof entry,
                      (off_t)((uintptr_t)start / small_page * sizeof entry)) == sizeof entry &&
                (pages[page] = entry % (UINT64_C(1) << FRAME_BITS) * small_page);
    }
    if (map >= 0)
        close(map);
    return found ? SMI_OK
                 : bus->host->fail(SMI_ERR_SYSTEM,
                                   "%s: physical addresses need CAP_SYS_ADMIN; or bind it to "
                                   "vfio-pci",
                                   bus->name.text);
}

static smi_status map_huge_pages(struct bus *bus, size_t bytes)
{
    char *path = bus->memory_file.text;
    if (!*path)
        snprintf(path, PATH_MAX, "/dev/hugepages/smi-nic-%.32s", bus->name.text);
    smi_status status = bus_map_file(bus, bytes);
    return status ? bus->host->fail(status, "%s (it needs %zu huge pages of 2 MiB)",
                                    smi_last_error(), (size_t)(bytes / SMI_NIC_PAGE_BYTES))
                  : SMI_OK;
}

static smi_status share(struct bus *bus, size_t page_count, uint64_t *pages)
{
    if (bus->facts.translated)
        return bus->host->fail(SMI_ERR_INVALID,
                               "%s is behind an IOMMU; bind it to vfio-pci, or boot with iommu=pt",
                               bus->name.text);
    smi_status status = map_huge_pages(bus, page_count * SMI_NIC_PAGE_BYTES);
    if (status || (status = find_pages(bus, page_count, pages)))
        return status;
    return pci_allow_dma(bus->host, bus->name.text, true);
}

static void forbid_dma(struct bus *bus)
{
    pci_allow_dma(bus->host, bus->name.text, false);
}

const struct bus_ops sysfs_bus = {"sysfs", open_resource, share, forbid_dma};
