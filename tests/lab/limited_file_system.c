/* Preloaded, it refuses what some file systems lack: NO_FLOCK as Lustre's `noflock` does, NO_SOCKETS as AFS does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

int flock(int descriptor, int operation) {
    if (getenv("NO_FLOCK")) return errno = ENOSYS, -1;
    return ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(descriptor, operation);
}

int bind(int descriptor, __CONST_SOCKADDR_ARG address, socklen_t length) {
    const struct sockaddr_un *local = address.__sockaddr_un__;
    if (getenv("NO_SOCKETS") && local->sun_family == AF_UNIX && length > sizeof(sa_family_t) && local->sun_path[0])
        return errno = EPERM, -1;
    return ((int (*)(int, const void *, socklen_t))dlsym(RTLD_NEXT, "bind"))(descriptor, local, length);
}
