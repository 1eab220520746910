"""From a routine to machine code: the compiler, the linker, and the places where its output is kept."""
