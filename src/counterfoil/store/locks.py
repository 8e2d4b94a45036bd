"""A folder is in use for as long as a process holds its lock, which ends with the process."""

import fcntl


def try_lock(folder_fd: int) -> bool:
    try:
        fcntl.flock(folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
