"""Running generated code: in this process or under QEMU, on one thread or many."""
