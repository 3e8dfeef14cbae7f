"""Tell the supervisor what a process's threads are doing, without disturbing them."""
