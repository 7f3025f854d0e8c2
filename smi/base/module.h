/* Modules that were built with the library, and that bring other libraries with them. */
#ifndef SMI_BASE_MODULE_H
#define SMI_BASE_MODULE_H

#include <limits.h>
#include <signal.h>
#include <smi/smi.h>

void module_folder(char folder[PATH_MAX]); /* the library's own, or "" */
/* Loads `file` from there, for good. SMI_ERR_UNSUPPORTED if it cannot. */
smi_status module_find(const char *file, const char *symbol, const void **found);

/* Those libraries install signal handlers and start threads as they load and start. Between these
 * two calls that leaves no mark on the program: its handlers are put back, the threads take no
 * signals and are called "smi-helper", and no descriptor is given the number 0, 1 or 2. */
struct guest {
    struct sigaction actions[32];
    sigset_t mask;
    stack_t stack;
    char name[16];
    int placeholders[3]; /* in the places of closed standard streams, or -1 */
};

void guest_enter(struct guest *guest);
void guest_leave(const struct guest *guest);

#endif
