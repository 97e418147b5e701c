/* Preloaded, it makes flock as strict as on NFS (flock(2), "NFS details"). With -DNO_LOCKS, no lock is granted. */
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int fd, int operation) {
#ifdef NO_LOCKS
    errno = ENOLCK;
    return -1;
#endif
    int mode = fcntl(fd, F_GETFL) & O_ACCMODE;
    if ((operation & LOCK_EX && mode == O_RDONLY) || (operation & LOCK_SH && mode == O_WRONLY)) {
        errno = EBADF;
        return -1;
    }
    return syscall(SYS_flock, fd, operation);
}
