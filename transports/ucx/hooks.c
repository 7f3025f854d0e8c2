#include "ucx/hooks.h"

#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct library {
    uintptr_t base;
    uintptr_t read_only, read_only_end; /* the pages that the loader protected after relocation */
    const Elf64_Dyn *dynamic;
};

/* libucp, libucs or libuct. Python wheels add a hyphen and a hash to the name. */
static bool is_ucx(const char *path)
{
    const char *name = basename(path);
    return strlen(name) > 7 && !strncmp(name, "libuc", 5) && strchr("pst", name[5]) &&
           strchr(".-", name[6]);
}

static uintptr_t page_of(uintptr_t address)
{
    return address & -(uintptr_t)getpagesize();
}

static uintptr_t value_of(const struct library *library, Elf64_Sxword tag)
{
    const Elf64_Dyn *entry = library->dynamic;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* Some loaders have added the base already, and some have not. */
static const void *address_of(const struct library *library, Elf64_Sxword tag)
{
    uintptr_t value = value_of(library, tag);
    return (const void *)(value < library->base ? value + library->base : value);
}

static void replace(const struct library *library, uintptr_t slot, void (*function)(void))
{
    void *page = (void *)page_of(slot);
    bool read_only = slot >= library->read_only && slot < library->read_only_end;
    if (read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0)
        return;
    __atomic_store_n((void (**)(void))slot, function, __ATOMIC_RELEASE);
    if (read_only)
        mprotect(page, 1, PROT_READ);
}

static void relocate(const struct library *library, Elf64_Sxword list_tag, Elf64_Sxword bytes_tag,
                     const struct hook *table)
{
    const Elf64_Rela *list = address_of(library, list_tag);
    const Elf64_Sym *symbols = address_of(library, DT_SYMTAB);
    const char *names = address_of(library, DT_STRTAB);
    for (size_t i = 0, count = value_of(library, bytes_tag) / sizeof *list; i < count; i++) {
        const char *name = names + symbols[ELF64_R_SYM(list[i].r_info)].st_name;
        for (const struct hook *hook = table; *name && hook->name; hook++)
            if (!strcmp(name, hook->name))
                replace(library, library->base + list[i].r_offset, hook->replacement);
    }
}

static int visit(struct dl_phdr_info *info, size_t info_bytes, void *argument)
{
    const struct hook *table = *(const struct hook **)argument;
    struct library library = {.base = info->dlpi_addr};
    (void)info_bytes;
    for (size_t i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        uintptr_t start = library.base + segment->p_vaddr;
        if (segment->p_type == PT_DYNAMIC)
            library.dynamic = (const Elf64_Dyn *)start;
        if (segment->p_type == PT_GNU_RELRO) {
            library.read_only = page_of(start);
            library.read_only_end = page_of(start + segment->p_memsz);
        }
    }
    if (library.dynamic && is_ucx(info->dlpi_name)) {
        relocate(&library, DT_JMPREL, DT_PLTRELSZ, table);
        relocate(&library, DT_RELA, DT_RELASZ, table); /* for a build without a PLT */
    }
    return 0;
}

void hooks_install(const struct hook *table)
{
    dl_iterate_phdr(visit, &table);
}
